"""What each way to shard would cost in memory and in traffic, by tracing the real model."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from multinode.errors import InputError
from multinode.recipe.flags import Flags, deepspeed_json
from multinode.recipe.planning import axes, memory, tracing
from multinode.tasks import Task

PLAIN: dict[str, Any] = {"hybrid_shard": False, "reshard_every": "block"}
SHARDINGS: list[dict[str, Any]] = [  # the fastest first
    {"strategy": "ddp"},
    {"strategy": "fsdp", "hybrid_shard": True, "reshard_every": "step"},
    {"strategy": "fsdp", "hybrid_shard": True},
    {"strategy": "fsdp", "reshard_every": "step"},
    {"strategy": "fsdp"},
]


class Untraceable(Exception):
    """The model does not run on fake tensors."""


class Option(NamedTuple):
    traffic: float
    peak: float
    flags: dict[str, Any]


def possible_shardings(hosts: Sequence[str]) -> list[dict[str, Any]]:
    return [one for one in SHARDINGS if suits_hybrid(hosts) or "hybrid_shard" not in one]


def suits_hybrid(hosts: Sequence[str]) -> bool:
    """Whether these are several nodes, each with the same number of ranks above 1."""
    counts = Counter(hosts)
    return len(set(counts.values())) == 1 and 1 < len(counts) < len(hosts)


class Costs:
    def __init__(
        self, task: Task, net: nn.Module, hosts: Sequence[str], example: Callable[[int], Any], on_gpu: bool
    ) -> None:
        """`example` makes a batch of any size."""
        self.task, self.net, self.hosts, self.example, self.on_gpu = task, net, hosts, example, on_gpu
        self.traces: dict[tuple[int, ...], list[tracing.Trace]] = {}

    def options(self, flags: Flags, shardings: list[dict[str, Any]], traced_size: int) -> list[Option]:
        """These ways to shard, with the least traffic first."""
        found = []
        for sharding in shardings:
            peaks, traffic = self.of(replace(flags, **PLAIN | sharding), traced_size)
            # DDP comes first in any case: it sends the gradients once, and gathers no weights.
            found.append(Option(traffic * (sharding["strategy"] != "ddp"), max(peaks), sharding))
        return sorted(found, key=lambda option: option.traffic)

    def of(self, flags: Flags, traced_size: int) -> tuple[list[float], float]:
        """Each stage's peak memory, and a node's traffic."""
        layout, scale = axes.of(flags, self.hosts), flags.batch_size / traced_size
        key = traced_size, flags.activation_checkpointing, layout.tensor
        if key not in self.traces:
            batch = self.example(traced_size)
            try:
                with tracing.fused_attention() if flags.gpu or self.on_gpu else contextlib.nullcontext():
                    self.traces[key] = tracing.trace(self.task, self.net, batch, flags, layout)
            except InputError:
                raise
            except Exception as error:  # such as a branch on a tensor's values, which fake ones lack
                raise Untraceable(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}") from error
        name = deepspeed_json.like_preset(flags) if flags.strategy.startswith("deepspeed") else flags.strategy
        traces = self.traces[key]
        peaks = [
            memory.peak_memory(trace, flags, layout, name, stage, scale) for stage, trace in enumerate(traces)
        ]
        return peaks, memory.traffic(traces, flags, layout, name, scale)
