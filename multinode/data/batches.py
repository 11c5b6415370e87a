"""Divide a dataset among the ranks, and weigh each batch so that the split does not change the loss."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import time
import zlib
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from multinode.cluster.group import PendingSum
from multinode.cluster.job import Job, parts_of
from multinode.data.mixture import Mixture
from multinode.data.sampler import StepSampler, evenly_spread, sample_at
from multinode.errors import InputError

T = TypeVar("T")


class Batch(NamedTuple):
    data: Any  # what collate() made, on the device
    # In training, the batch's token count divided by the mean over the step's batches, so 1 if all are equal.
    # In validation, the batch's token count, so 0 for padding.
    weight: float
    last: bool = True  # whether this is the last batch of its step

    def pin_memory(self) -> "Batch":
        """The DataLoader calls this. Its default skips dataclasses, and strips a tuple's attributes."""
        return self._replace(data=pinned(self.data))


class LeftOut(tuple[Any, ...]):
    """A dataset's stand-in for a sample that it cannot read. Validation does not count it."""


class StepBatches(list[Batch]):
    """This rank's batches of one step."""

    tokens: float = 0  # on all ranks together, if they are counted


def seed_everything(*numbers: int) -> int:
    """Seed the CPU generators of random, numpy and torch from these numbers together."""
    seed = zlib.crc32(repr(numbers).encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


class Batches:
    """`count` gives the number of tokens that a batch's loss is averaged over, or None to count samples."""

    def __init__(
        self,
        job: Job,
        dataset: Any,
        *,
        batch_size: int,
        global_batch_size: int,
        seed: int,
        share: tuple[int, int] | None = None,
        collate: Callable[[list[Any]], Any] = default_collate,
        count: Callable[[Any], int | None] | None = None,
        workers: int | None = None,
        dropout_rank: int | None = None,
    ) -> None:
        parts = parts_of(job)
        self.job, self.dataset, self.seed, self.collate = job, dataset, seed, collate
        self.group, self.phases, self.steps = parts.group, parts.phases, parts.steps
        self.workers = parts.hardware.workers if workers is None else workers
        self.sampler = StepSampler(
            job,
            len(dataset),
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            seed=seed,
            share=share,
        )
        # Trying one sample also shows a mistake in the dataset or in collate() before anything is written.
        self.count = count if count and self.read(lambda: count(collate([dataset[0]])) is not None) else None
        # Ranks with the same dropout_rank draw the same dropout.
        self.dropout_rank = self.sampler.rank if dropout_rank is None else dropout_rank

    def read(self, work: Callable[[], T]) -> T:
        """Run `work`, which reads samples, in a worker if this loader has any.

        A dataset may open a file at its first sample. Opened in this process, that file and its position
        would be shared by all the workers that are forked later.
        """
        return in_worker(work) if self.workers else work()

    def after(self, done: int, last: int | None = None) -> Iterator[StepBatches]:
        """The steps after `done`, up to `last` or without end.

        A batch's weight needs the tokens of its whole step, on all ranks. So we read one step ahead,
        and the ranks add up its tokens while they train.
        """
        job, sampler, passes = self.job, self.sampler, self.sampler.accumulation
        end = 2**62 if last is None else last * passes
        loaded = self.load(self.training_batch, range(done * passes, end))

        def read_step() -> tuple[list[Batch], PendingSum | None]:
            batches = list(itertools.islice(loaded, passes))
            weight = sum(batch.weight for batch in batches)
            return batches, self.group.start_sum(weight) if self.count else None

        job.mark("loading data", done + 1, slow=True)  # the workers start, and every cache is cold
        ahead, pending = read_step()
        for step in range(done + 1, end // passes + 1):
            total = pending.read()[0] * sampler.ranks / job.world_size if pending else None
            with self.loading(step, slow=step == done + 1):
                batches = self.weigh(ahead, total)
                ahead, pending = read_step()
            yield batches

    def weigh(self, loaded: list[Batch], total: float | None) -> StepBatches:
        """`total` is the sum of the step's weights on all ranks, unless all its batches are alike."""
        sampler = self.sampler
        mean = sampler.batch_size if total is None else total / (len(loaded) * sampler.ranks) or 1
        batches = StepBatches(Batch(self.on_device(b), b.weight / mean, b is loaded[-1]) for b in loaded)
        batches.tokens = (total or 0) if self.count else 0
        return batches

    @contextlib.contextmanager
    def loading(self, step: int, slow: bool) -> Iterator[None]:
        job, started = self.job, time.perf_counter()
        job.mark("loading data", step, slow)
        yield
        # Dropout draws the same numbers in this step whether or not the run was resumed.
        seed = seed_everything(self.seed, step, self.dropout_rank)
        if job.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.phases.count_loading(time.perf_counter() - started)

    def each_once(self, limit: int = 0) -> Iterator[Batch]:
        """Yield each sample once, or `limit` evenly spread ones.

        Ranks that run out get padding, since a sharded model needs every rank in every forward pass.
        """
        indices = evenly_spread(len(self.dataset), limit)

        def make(number: int) -> Batch:
            positions = self.sampler.positions(number)
            wanted = [(index, -1 - index) for index in indices[positions.start : positions.stop]]
            return self.collect(wanted, to_count=True)

        self.job.mark("validating", slow=not self.steps.has_begun)  # at the start, every cache is cold
        for batch in self.load(make, range(self.passes(limit))):
            self.job.mark("validating")
            yield Batch(self.on_device(batch), batch.weight)

    def passes(self, limit: int = 0) -> int:
        """How many batches each_once() gives."""
        samples = min(limit or len(self.dataset), len(self.dataset))
        return -(-samples // (self.sampler.batch_size * self.sampler.ranks))

    def on_device(self, batch: Batch) -> Any:
        return to_device(batch.data if batch.weight else self.filler, self.job.device)

    def training_batch(self, number: int) -> Batch:
        return self.collect(
            [(self.index_at(position), position) for position in self.sampler.positions(number)]
        )

    def index_at(self, position: int) -> int:
        if isinstance(self.dataset, Mixture):
            return self.dataset.sample_at(position, self.seed)
        return sample_at(position, len(self.dataset), self.seed)

    def indices_of(self, step: int) -> list[int] | None:
        """The samples that this rank trains on in a step."""
        numbers = range((step - 1) * self.sampler.accumulation, step * self.sampler.accumulation)
        return [self.index_at(position) for number in numbers for position in self.sampler.positions(number)]

    def collect(self, wanted: list[tuple[int, int]], to_count: bool = False) -> Batch:
        samples = []
        for index, position in wanted:
            seed_everything(self.seed, position)  # a random augmentation is the same on any rank
            sample = self.dataset[index]
            if not (to_count and isinstance(sample, LeftOut)):
                samples.append(sample)
        return self.join(samples)

    def join(self, samples: list[Any]) -> Batch:
        if not samples:
            return Batch(None, 0)
        data = self.collate(samples)
        return Batch(data, float(self.count(data) or 0) if self.count else len(samples))

    def example(self, size: int) -> Any:
        """A batch of any size from the start of the run, on the CPU."""
        wanted = [(self.index_at(position), position) for position in range(size)]
        return self.read(lambda: self.collect(wanted).data)

    @functools.cached_property
    def filler(self) -> Any:
        """A stand-in, with weight 0, for a batch that has nothing to count and so would give a NaN loss."""
        return self.read(self.first_that_counts)

    def first_that_counts(self) -> Any:
        for index in range(len(self.dataset)):
            if (batch := self.collect([(index, 0)], to_count=True)).weight:
                return batch.data
        raise InputError("no sample of the dataset has a token to learn from or to validate on")

    def load(self, make: Callable[[int], Batch], numbers: range) -> Iterator[Batch]:
        loader: Iterable[Batch | InputError] = DataLoader(
            BatchDataset(make),
            batch_size=None,
            sampler=numbers,
            collate_fn=lambda batch: batch,
            num_workers=self.workers,
            # Forked workers share the dataset's memory, and its classes need not be picklable.
            multiprocessing_context="fork" if self.workers else None,
            pin_memory=self.job.device.type == "cuda",
        )
        batches = iter(loader)
        for number, batch in zip(numbers, batches, strict=False):
            if isinstance(batch, InputError):
                raise batch
            if number == numbers[-1]:  # exhausting the loader stops its workers, and Lightning would not
                next(batches, None)
            yield batch


@dataclasses.dataclass
class Sized(Generic[T]):
    """Batches with a length, which keeps Lightning from reading one ahead."""

    make: Callable[[], Iterator[T]]
    length: int

    def __iter__(self) -> Iterator[T]:
        return self.make()

    def __len__(self) -> int:
        return self.length


def in_worker(work: Callable[[], T]) -> T:
    """Run this in a loader worker of its own."""
    (result,) = DataLoader(
        BatchDataset(lambda _: work()),
        batch_size=None,
        sampler=[0],
        collate_fn=lambda result: result,
        num_workers=1,
        multiprocessing_context="fork",
        generator=torch.Generator().manual_seed(0),  # so as not to draw from the global generator
    )
    if isinstance(result, InputError):
        raise result
    return result


class BatchDataset(torch.utils.data.Dataset[Any]):
    """A dataset whose items are whole batches."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self.make = make

    def __getitem__(self, index: int) -> Any:
        try:
            return self.make(index)
        except InputError as error:  # an error that a worker raises would arrive wrapped in a traceback
            return error


def to_device(data: Any, device: torch.device) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=True)
        return value.to(device) if hasattr(type(value), "to") else map_members(move, value)

    return move(data)


def pinned(data: Any) -> Any:
    return data.pin_memory() if hasattr(type(data), "pin_memory") else map_members(pinned, data)


def map_members(function: Callable[[Any], Any], data: Any) -> Any:
    """A copy of a container or a dataclass, with the function applied to its items and its attributes.

    A user's class may have any constructor, so the copy is made without calling the constructor.
    """
    names = set(getattr(data, "__dict__", ()))
    if isinstance(data, dict | list):
        made: Any = copy.copy(data)
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            made[key] = function(item)
    elif isinstance(data, tuple) and (hasattr(data, "__dict__") or hasattr(data, "_fields")):
        made = tuple.__new__(type(data), map(function, data))
    elif isinstance(data, tuple):
        made = type(data)(map(function, data))
    elif dataclasses.is_dataclass(data) and not isinstance(data, type):
        made = copy.copy(data)
        names |= {field.name for field in dataclasses.fields(data) if hasattr(data, field.name)}
    elif isinstance(data, Mapping | UserList) and names:  # it keeps its items in an attribute
        made = copy.copy(data)
    elif isinstance(data, Mapping):
        made = {key: function(item) for key, item in data.items()}
    else:
        return data
    for name in names:  # the class may be frozen, and then plain setattr() would raise
        object.__setattr__(made, name, function(getattr(data, name)))
    return made
