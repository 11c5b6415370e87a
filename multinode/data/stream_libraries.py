"""What streams of `datasets`, WebDataset and torchdata need, to resume with no sample lost.

This file uses private names of all three. test_streams.py fails if one of them changes.
"""

import importlib.metadata
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from multinode.errors import InputError
from multinode.packages import need


def stateful_loader_class() -> Any:
    found = need("torchdata.stateful_dataloader", "an IterableDataset").StatefulDataLoader
    if importlib.metadata.version("torchdata").startswith("0.11."):
        vars(torch)["set_vital"] = lambda *_: None  # torchdata 0.11 calls this deprecated function
    return found


def parts_of(stream: Any, seen: set[int] | None = None) -> Iterator[Any]:
    """The stream, and those that it wraps, mixes or is made of."""
    seen = set() if seen is None else seen
    seen.add(id(stream))
    yield stream
    for value in list(getattr(stream, "__dict__", {}).values()):
        values = value.values() if isinstance(value, dict) else value
        for part in values if isinstance(value, list | tuple | dict) else [value]:
            is_part = isinstance(part, IterableDataset) or library_of(part) in ("datasets", "webdataset")
            if is_part and id(part) not in seen:
                yield from parts_of(part, seen)


def library_of(part: Any) -> str:
    return type(part).__module__.partition(".")[0]


def shuffle_buffers(stream: Any) -> list[Any]:
    """The shuffle buffers of `datasets` in a stream. Their state_dict() omits the samples that they hold."""
    return [part for part in parts_of(stream) if type(part).__name__ == "BufferShuffledExamplesIterable"]


def make_repeatable(stream: Any) -> None:
    """A resumed job may read the epoch again, so its order must not depend on the clock or the process."""
    for buffer in shuffle_buffers(stream):
        entropy = buffer.generator.bit_generator.seed_seq.entropy
        if isinstance(entropy, int) and entropy >= 2**64:  # numpy has taken 128 bits from the system
            raise InputError(
                "the stream's shuffle() has no seed, so every rank and every resumed job would read it in "
                "another order. Call shuffle(seed=0), which still gives each epoch an order of its own."
            )
    for part in parts_of(stream):
        if library_of(part) == "webdataset":
            mend_webdataset(part)


def mend_webdataset(part: Any) -> None:
    """Make WebDataset draw from Python's generator, which each worker seeds from the seed and the epoch."""
    if hasattr(part, "pipeline"):
        # This check fails in a worker or a rank that gets no shard. Stream notices if all are empty.
        part.pipeline = [stage for stage in part.pipeline if getattr(stage, "__name__", "") != "check_empty"]
    elif getattr(getattr(part, "f", None), "__name__", "") == "_shuffle":
        if part.kw.get("seed") is None and part.kw.get("rng") is None:
            part.kw["rng"] = random
    elif type(part).__name__ == "ResampledShards" and not part.deterministic:
        of_worker = part.worker_seed
        part.deterministic, part.worker_seed = True, lambda: of_worker() + random.getrandbits(31)


def batches_read(state: dict[str, Any]) -> int:
    """How many batches a StatefulDataLoader with workers has yielded, according to its state."""
    return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])


def has_streams_state(state: dict[str, Any]) -> bool:
    """Whether the stream or its iterator has added a state_dict() of its own to the loader's."""
    worker = state["_snapshot"]["_worker_snapshots"]["worker_0"]
    return worker["dataset_state"] is not None or worker["fetcher_state"]["dataset_iter_state"] is not None
