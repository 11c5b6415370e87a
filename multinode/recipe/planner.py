"""Decide the flags that were left at auto, and tell a dry run whether its job will fit."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from multinode.cluster.job import Job
from multinode.console import table
from multinode.errors import InputError
from multinode.recipe import deepspeed_json, estimate, gpus, layouts, tracing
from multinode.recipe.flags import Flags
from multinode.recipe.settings import Settings

USABLE = 0.9  # of a GPU's memory; CUDA, NCCL and fragments take the rest
ROOM = 0.6  # what the training state may take if the activations are not known
NEGLIGIBLE = 0.02  # sharding a smaller state than this could not make a job fit, so auto skips the trace
PLAIN: dict[str, Any] = {"hybrid_shard": False, "reshard_every": "block"}
SHARDINGS: list[dict[str, Any]] = [
    {"strategy": "ddp"},
    {"strategy": "fsdp", "hybrid_shard": True},
    {"strategy": "fsdp", "reshard_every": "step"},
    {"strategy": "fsdp"},
]


class Planner:
    def __init__(
        self,
        settings: Settings,
        hosts: list[str],
        job: Job,
        net: nn.Module,
        batch: Callable[[int], Any] | None,
    ) -> None:
        """`batch` makes one of any size."""
        self.settings, self.flags, self.hosts = settings, settings.flags, hosts
        self.job, self.net, self.batch = job, net, batch
        job.barrier()  # the first exchange also compares the ranks' devices
        self.memory = (
            gpus.parse(self.flags.gpu)[0] if self.flags.gpu else min(info.memory for info in job.device_infos)
        )
        self.counts = Counter(hosts)
        self.sizes = estimate.state_bytes(*count_parameters(net), len(hosts), min(self.counts.values()))
        self.traces: dict[tuple[int, ...], list[tracing.Trace]] = {}

    def resolve_auto_flags(self) -> None:
        flags, notes, counts = self.flags, self.settings.notes, self.counts
        self.resolve_precision()
        if flags.strategy == "auto":
            self.resolve_strategy()
        if flags.hybrid_shard and len(set(counts.values())) > 1:
            raise InputError(f"--hybrid_shard needs as many ranks on each node, and they have {dict(counts)}")
        if flags.hybrid_shard and len(counts) in (1, len(self.hosts)):
            notes.append("Warning: --hybrid_shard gains nothing without several nodes of several ranks.")

    def resolve_precision(self) -> None:
        flags, on_gpu = self.flags, self.job.device.type == "cuda"
        lacking = [info.name for info in self.job.device_infos if not info.bf16]
        if flags.dry_run and flags.gpu:
            lacking, on_gpu = [] if gpus.parse(flags.gpu)[1] else [flags.gpu], True
        if flags.precision == "auto":
            without_bf16: Any = "fp16" if on_gpu else "fp32"
            flags.precision = without_bf16 if lacking else "bf16"
        elif flags.precision == "bf16" and lacking and on_gpu:
            raise InputError(
                f"--precision=bf16 needs an A100, an MI100 or newer, and this is a {lacking[0]}. Use fp16."
            )

    def resolve_strategy(self) -> None:
        flags, state = self.flags, self.sizes["ddp"]
        fixed = len(self.hosts) == 1 or self.settings.task.unused_parameters
        choice = SHARDINGS[0 if fixed or state <= ROOM * self.memory else -1]
        why = f"the whole training state takes {in_units(state)} of a device's {in_units(self.memory)}"

        def by_trace() -> tuple[dict[str, Any], str]:
            with contextlib.suppress(Untraceable):
                options = self.options(flags, flags.batch_size)
                fitting = [option for option in options if option[1] <= USABLE * self.memory]
                _, peak, best = fitting[0] if fitting else min(options, key=lambda option: option[1])
                fit = "none fits, and it is the smallest"
                if fitting:
                    fit = "it has the least traffic of those that fit"
                return best, f"{fit}, with a peak of {in_units(peak)} of a device's {in_units(self.memory)}"
            return choice, why

        if not fixed and self.batch and state > NEGLIGIBLE * self.memory:
            self.job.mark("estimating memory", slow=True)
            choice, why = self.job.once(by_trace)
        vars(flags).update(choice)
        self.settings.chosen = [name for name in choice if name != "strategy"]
        self.settings.notes.append(
            f"--strategy=auto is {as_flags(choice).removeprefix('--strategy=')}: {why}."
        )

    def options(self, flags: Flags, traced_size: int) -> list[tuple[float, float, dict[str, Any]]]:
        """The traffic, the peak and the flags of each way to shard, with the least traffic first."""
        several = len(set(self.counts.values())) == 1 and 1 < len(self.counts) < len(self.hosts)
        found = []
        for sharding in SHARDINGS[:1] if self.settings.task.unused_parameters else SHARDINGS:
            if several or "hybrid_shard" not in sharding:
                peaks, traffic = self.cost(replace(flags, **PLAIN | sharding), traced_size)
                # DDP comes first in any case: it sends the gradients once, and gathers no weights.
                found.append((traffic * (sharding["strategy"] != "ddp"), max(peaks), sharding))
        return sorted(found, key=lambda option: option[0])

    def cost(self, flags: Flags, traced_size: int) -> tuple[list[float], float]:
        """Each stage's peak memory, and a node's traffic."""
        layout, scale = layouts.of(flags, self.hosts), flags.batch_size / traced_size
        key = traced_size, flags.activation_checkpointing, layout.tensor
        if key not in self.traces:
            assert self.batch
            for_gpu = flags.gpu or self.job.device.type == "cuda"
            try:
                with tracing.fused_attention() if for_gpu else contextlib.nullcontext():
                    batch = self.batch(traced_size)
                    self.traces[key] = tracing.trace(self.settings.task, self.net, batch, flags, layout)
            except Exception as error:  # such as a branch on a tensor's values, which fake ones lack
                raise Untraceable(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}") from error
        name = deepspeed_json.like_preset(flags) if flags.strategy.startswith("deepspeed") else flags.strategy
        traces = self.traces[key]
        peaks = [
            estimate.peak_memory(trace, flags, layout, name, stage, scale)
            for stage, trace in enumerate(traces)
        ]
        return peaks, estimate.traffic(traces, flags, layout, name, scale)

    def report(self) -> str:
        """For a dry run."""
        rows = [(name, in_units(size)) for name, size in self.sizes.items()]
        lines = [table([("strategy", "training state per device, without activations"), *rows])]
        alone = self.job.world_size == 1
        if not self.batch or (layouts.of(self.flags, self.hosts).splits_model and not alone):
            advice = "For the peak memory, start the dry run with plain python."
            return "\n".join([*lines, advice])
        self.job.mark("estimating memory", slow=True)
        with tracing.fake_ranks(self.job, len(self.hosts)) if alone else contextlib.nullcontext():
            try:
                return "\n".join([*lines, *self.verdict(alone)])
            except Untraceable as error:
                why = f"the model does not run on fake tensors: {error}"
                return "\n".join([*lines, f"The peak memory is not known, since {why}"])

    def verdict(self, may_split: bool) -> Iterator[str]:
        flags, device = self.flags, f"a device's {in_units(self.memory)}"
        peaks, traffic = self.cost(flags, flags.batch_size)
        ranks = len(self.hosts) // len(peaks)
        for stage, peak in enumerate(peaks):
            who = f"rank {stage}" if ranks == 1 else f"ranks {stage * ranks} to {(stage + 1) * ranks - 1}"
            yield f"Peak memory of {who}, activations included: {in_units(peak)}"
        yield f"Traffic between nodes per step, sent and received by one node: {in_units(traffic)}"
        if not flags.gpu and self.job.device.type == "cpu":
            yield "This is for CPUs. To plan for a GPU, name it, as in --gpu=A100 or --gpu=80GB."
        if max(peaks) <= USABLE * self.memory:
            yield f"The job fits {device}."
        elif changes := self.cheapest(may_split):
            yield f"The job does not fit {device}. The cheapest flags with which it does: {as_flags(changes)}"
        else:
            yield (
                f"The job does not fit {device}, nor would it with other flags. Ask for more nodes, "
                "or try --pipeline_parallel, --context_parallel or --strategy=deepspeed_stage_3_offload."
            )

    def cheapest(self, may_split: bool) -> dict[str, Any] | None:
        """Sharding and smaller batches cost no compute. Then come recomputation and tensor parallel."""
        flags, task = self.flags, self.settings.task
        steps: list[dict[str, Any]] = [{}]
        if task.blocks(self.net):
            steps.append({"activation_checkpointing": True})
        if may_split:
            for size in (2, 4, 8):
                with contextlib.suppress(InputError):
                    problem = layouts.limits(replace(flags, tensor_parallel=size), task, self.net, self.hosts)
                    if size > flags.tensor_parallel and not problem(
                        size, flags.pipeline_parallel, flags.context_parallel
                    ):
                        steps.append(steps[-1] | {"tensor_parallel": size})
        for step in steps:
            changed, fitting = replace(flags, **step), []
            share = (flags.global_batch_size or 0) // layouts.of(changed, self.hosts).data
            for size in (size for size in range(flags.batch_size, 0, -1) if share % size == 0):
                options = self.options(replace(changed, batch_size=size), traced_size=1)
                fitting += [
                    (traffic, size, sharding)
                    for traffic, peak, sharding in options
                    if peak <= USABLE * self.memory
                ]
            if fitting:
                _, size, sharding = min(fitting, key=lambda option: option[0])
                changes = {name: value for name, value in PLAIN.items() if getattr(flags, name) != value}
                changes |= sharding | step
                if size != flags.batch_size or "tensor_parallel" in step:
                    changes |= {"batch_size": size, "global_batch_size": flags.global_batch_size}
                return changes
        return None


class Untraceable(Exception):
    """The model does not run on fake tensors."""


def count_parameters(net: nn.Module) -> tuple[int, int]:
    """Those that are trained, and those that are frozen."""
    trained = sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
    return trained, sum(weight.numel() for weight in net.parameters()) - trained


def as_flags(values: dict[str, Any]) -> str:
    return " ".join(f"--{name}" if value is True else f"--{name}={value}" for name, value in values.items())


def in_units(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
