"""What it takes to open someone else's DataLoader in the middle of an epoch."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

# Only reading its batches again brings a worker's generators to where they were. For late steps of a long
# epoch that could take a job's whole time, so after this many seconds the batches are skipped unread.
REPLAY_SECONDS = 120
OTHER_AUGMENTATION = (
    "The loader goes on with the right samples. If its workers augment them at random, they draw other "
    "numbers than in an unbroken run."
)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_indices(loader: Any) -> bool:
    """Whether batches can be left out without reading them."""
    if not isinstance(loader, DataLoader) or has_state(loader) or isinstance(loader.dataset, IterableDataset):
        return False
    return hasattr(loader.batch_sampler, "__len__")


def generators_of(loader: Any) -> list[torch.Generator]:
    batches = getattr(loader, "batch_sampler", None)
    owners = [loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


class Skipping:
    """A batch sampler that leaves out its first batches."""

    def __init__(self, batches: Any) -> None:
        self.batches, self.skip = batches, 0

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batches, self.skip, None)

    def __len__(self) -> int:
        return len(self.batches)


@contextlib.contextmanager
def skipping(loader: Any, count: int, later_epoch: bool) -> Iterator[None]:
    """An iterator that is made in this block leaves out `count` batches. Later ones get all."""
    sampler = Skipping(loader.batch_sampler)
    vars(loader)["batch_sampler"] = sampler  # DataLoader forbids a plain assignment
    if loader.persistent_workers and later_epoch:
        iter(loader)  # starting the workers draws a number, which later epochs do not
    sampler.skip = count
    yield
    vars(loader)["batch_sampler"], sampler.skip = sampler.batches, 0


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


def about_the_same_place(trained: int, place: int, old: dict[str, Any], new: dict[str, Any]) -> str:
    return (
        f"Warning: {old['ranks']} ranks had trained {trained:,} batches of this epoch, and these "
        f"{new['ranks']} go on after batch {place:,}, which is about the same share of it. So this "
        "epoch may repeat some samples, or leave some out."
    )
