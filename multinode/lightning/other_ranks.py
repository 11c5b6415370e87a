"""What changes when a Trainer resumes on another number of ranks than saved its checkpoint."""

import random
import zlib
from typing import Any

import numpy as np
import torch

from multinode.checkpoint import generators
from multinode.checkpoint.draws import checksum
from multinode.cluster.job import Job


def own_generators(job: Job, ranks: int, saved: dict[Any, Any], present: dict[Any, Any]) -> dict[Any, Any]:
    """An added rank has read another's generators. Those that differ between ranks get a new seed there.

    All ranks call this together. If the checkpoint is of one rank, only the present ones show which differ.
    """
    if ranks >= job.world_size:
        return saved
    everyones = job.gather({key: checksum(one) for key, one in (saved if ranks > 1 else present).items()})
    own = dict(saved)
    for key in saved:
        if job.rank >= ranks and len({rank.get(key) for rank in everyones}) > 1:
            states = seeded(zlib.crc32(repr((job.rank, key, checksum(saved[key]))).encode()), job.device)
            own[key] = states.get(key, states["torch"])  # a loader's generator has a number for its key
    return own


def seeded(seed: int, device: torch.device) -> dict[str, Any]:
    """The states that the global generators would have with this seed."""
    before = generators.capture(device)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    states = generators.capture(device)
    generators.restore(before, device)
    return states
