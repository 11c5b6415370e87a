"""Let a resumed loop of the user's own draw the random numbers that it would have drawn without the stop."""

import random
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multinode.checkpoint import extras, generators
from multinode.cluster.job import Job

AT_SAVE = "generators.pt"
AT_STEP_END = "generators_after.pt"  # if the step drew more after its save, as a validation's loader does


def dump(job: Job, own: dict[str, Any]) -> bytes:
    """The file with every rank's generators. Only rank 0 gets it."""
    states = job.group.gather_on_rank_0(own)
    return extras.serialize({"ranks": states, "between_steps": job.has_stepped}) if states else b""


def read(checkpoint: Path) -> dict[str, Any] | None:
    files = [file for file in (checkpoint / AT_STEP_END, checkpoint / AT_SAVE) if file.exists()]
    return extras.read(files[0]) if files else None


def restore(job: Job, saved: list[dict[str, Any]], step: int) -> None:
    """On as many ranks, each gets its own back.

    On another number, a generator that is alike on all ranks, as it was then, goes on too. Any other gets a
    new seed from its present state and the step, so that it does not repeat the run's first draws.
    """
    if len(saved) == job.world_size:
        return generators.restore(saved[job.rank], job.device)
    present = {kind: checksum(state) for kind, state in generators.capture(job.device).items()}
    everyones = job.gather(present)
    seeds = {kind: zlib.crc32(repr((number, step)).encode()) for kind, number in present.items()}
    random.seed(seeds["random"])
    np.random.seed(seeds["numpy"])
    torch.default_generator.manual_seed(seeds["torch"])
    if "cuda" in seeds:
        torch.cuda.manual_seed(seeds["cuda"])
    state = generators.capture(job.device)
    for kind in present.keys() & saved[0].keys():
        if len({checksum(rank[kind]) for rank in saved}) == len({rank[kind] for rank in everyones}) == 1:
            state[kind] = saved[0][kind]
    generators.restore(state, job.device)


def checksum(state: Any) -> int:
    if isinstance(state, dict | tuple | list):
        state = [checksum(part) for part in (state.values() if isinstance(state, dict) else state)]
    return zlib.crc32(state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(state).encode())
