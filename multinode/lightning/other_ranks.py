"""What changes when a Trainer resumes on another number of ranks than saved its checkpoint."""

import math
import random
import zlib
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from multinode.checkpoint import generators
from multinode.checkpoint.draws import checksum
from multinode.cluster.job import Job


def global_batch_size(loaders: list[Any]) -> int | None:
    """Only under a DistributedSampler, which takes the samples in the same order on any number of ranks."""
    sampler, size = (getattr(loaders[0], name, None) for name in ("sampler", "batch_size"))
    if len(loaders) == 1 and size and isinstance(sampler, DistributedSampler):
        return int(size * sampler.num_replicas)
    return None


def same_place(trained: int, accumulation: int, old: dict[str, Any], new: dict[str, Any]) -> tuple[int, bool]:
    """How many batches make the same share of the epoch now, and whether they hold the very same samples."""
    if same_order := bool(old["global batch"] and new["global batch"]):
        place = Fraction(trained * old["global batch"], new["global batch"])
    elif math.inf not in (old["batches"], new["batches"]):
        place = Fraction(trained * new["batches"], old["batches"])
    else:  # a stream, which the ranks are taken to divide among themselves
        place = Fraction(trained * old["ranks"], new["ranks"])
    batches = min(place, new["batches"] - 1) // accumulation * accumulation
    return int(batches), same_order and batches == place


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
