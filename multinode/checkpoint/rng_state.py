"""Save and restore the generators, so that a user's resumed loop draws what an uninterrupted one would."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multinode.checkpoint import extras, generators
from multinode.checkpoint.packing import checksum
from multinode.cluster.group import Group
from multinode.cluster.job import Job

AT_SAVE = "generators.pt"
# Written if the step drew more numbers after its save, as a validation loader does.
AT_STEP_END = "generators_after.pt"


def dump(group: Group, own: dict[str, Any], between_steps: bool) -> bytes:
    """The file with every rank's generators. Only rank 0 gets it."""
    states = group.gather_on_rank_0(own)
    return extras.serialize({"ranks": states, "between_steps": between_steps}) if states else b""


def read(checkpoint: Path) -> dict[str, Any] | None:
    files = [file for file in (checkpoint / AT_STEP_END, checkpoint / AT_SAVE) if file.exists()]
    return extras.read(files[0]) if files else None


def restore(job: Job, ranks: int, saved: dict[str, Any]) -> None:
    """`ranks` is the checkpoint's world size, and `saved` holds the generators of rank job.rank % ranks."""
    generators.restore(separate(job, ranks, saved, generators.capture(job.device)), job.device)


def separate(job: Job, ranks: int, saved: dict[Any, Any], present: dict[Any, Any]) -> dict[Any, Any]:
    """Reseed the generators of added ranks, which would otherwise repeat the draws of a lower rank.

    Only generators that differ between ranks are reseeded. If a single rank saved the checkpoint, the
    `present` generators show which ones differ. All ranks call this together.
    """
    if ranks >= job.world_size:
        return saved
    everyones = job.gather({key: checksum(one) for key, one in (saved if ranks > 1 else present).items()})
    own = dict(saved)
    for key in saved:
        if job.rank >= ranks and len({rank.get(key) for rank in everyones}) > 1:
            states = seeded(checksum((job.rank, key, saved[key])) % 2**32, job.device)
            own[key] = states.get(key, states["torch"])  # a loader's generator has an integer key
    return own


def seeded(seed: int, device: torch.device) -> dict[str, Any]:
    """The states that the global generators would have with this seed."""
    with generators.preserved(device):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return generators.capture(device)
