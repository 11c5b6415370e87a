"""Batches from an IterableDataset. torchdata's stateful loader keeps each rank's place in it."""

import copy
import functools
import hashlib
import io
import itertools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader

from multinode.cluster import signals
from multinode.cluster.group import PendingSum
from multinode.cluster.job import Job
from multinode.data import stream_libraries
from multinode.data.batches import Batch, Batches, StepBatches, in_worker, seed_everything
from multinode.data.replay import Replay
from multinode.errors import InputError
from multinode.packages import need

PEEK = 4  # samples that are compared between ranks, and between workers
MOST_VALIDATED = 100_000  # samples of a stream, which are held in memory


class Stream(Batches):
    """Each sample is trained on once per epoch. A rank whose share has ended runs padding until all have."""

    def __init__(self, job: Job, dataset: Any, **options: Any) -> None:
        self.loader_class = stream_libraries.stateful_loader_class()
        stream_libraries.make_repeatable(dataset)
        self.stream, self.options, self.seed = dataset, options, options["seed"]
        rank, ranks = options.get("share") or (job.rank, job.world_size)
        job.mark("opening the stream", slow=True)
        first = self.peek(workers=2)
        splits_by_worker = len(first) > 1 and fingerprint(first[0::2]) != fingerprint(first[1::2])
        # Without our help, a stream that does not split itself would give every rank the same samples.
        data_ranks, everyones = zip(*job.gather((rank, fingerprint(first))), strict=True)
        if len(set(zip(data_ranks, everyones, strict=True))) > ranks:
            raise InputError(
                "the ranks that hold one copy of a split model need the same samples, and this stream gives "
                "them different ones. Let it yield the same samples on every rank, and it is split for you."
            )
        self.shared = ranks > 1 and len(set(everyones)) == 1
        if self.shared and isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            split = need("datasets.distributed", "this stream").split_dataset_by_node
            self.stream, self.shared = split(dataset, rank, ranks), False
        # Batches makes padding from these few samples. They come from one rank, since another may have none.
        if not any(everyones):
            raise InputError("the stream is empty")
        giver = next(rank for rank, found in enumerate(everyones) if found)
        samples = job.gather(first if job.rank == giver else [])[giver]
        super().__init__(job, samples, **options)
        # Always use a worker, since it has random generators of its own, which a resumed run can replay.
        workers = max(1, self.workers) if splits_by_worker else 1
        self.place: dict[str, Any] = {"epoch": 0, "workers": workers, "loader": {}, "ended": False}
        self.place["batch_size"] = self.sampler.batch_size

    def peek(self, workers: int) -> list[Any]:
        """The stream's first samples, taken in turn from workers that all have the same seed."""
        seed = functools.partial(seed_worker, (self.seed,), by_worker=False)
        options: dict[str, Any] = {"worker_init_fn": seed, "multiprocessing_context": "fork"}
        loader = DataLoader(self.stream, None, num_workers=workers, collate_fn=lambda one: one, **options)
        return list(itertools.islice(loader, PEEK * workers))

    def indices_of(self, step: int) -> None:
        """Return None, since a stream's samples have no indices."""

    def state_dict(self) -> dict[str, Any]:
        """The place after the step that was handed out last. The loader itself is one step further."""
        return self.place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (size := state["batch_size"]) != self.sampler.batch_size:
            raise InputError(
                f"the place in a stream is counted in batches, so resume with --batch_size={size}"
            )
        self.place = state

    def open(self, place: dict[str, Any]) -> tuple[Any, Iterator[Batch]]:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(place["epoch"])
        numbers = self.seed, place["epoch"], 0 if self.shared else self.sampler.rank
        loader = self.loader_class(
            self.stream,
            self.sampler.batch_size,
            collate_fn=self.join,
            num_workers=place["workers"],
            worker_init_fn=functools.partial(seed_worker, numbers),
            multiprocessing_context="fork",
            pin_memory=self.job.device.type == "cuda",
        )
        if place["ended"]:
            return loader, iter(())
        loader.load_state_dict(copy.deepcopy(place["loader"]))
        return loader, iter(loader)

    def resume(self, place: dict[str, Any]) -> tuple[Any, Iterator[Batch], dict[str, Any]]:
        """Open the stream at a saved place. All ranks call this together, and take the same branch."""
        job, saved = self.job, place["loader"]
        has_state = not saved or stream_libraries.has_streams_state(saved)
        buffered = sum(buffer.buffer_size for buffer in stream_libraries.shuffle_buffers(self.stream))
        count = stream_libraries.batches_read(saved) if saved and (buffered or not has_state) else 0
        replay = Replay(job, count, self.steps.seconds_left)
        if not replay.most:
            return *self.open(place), place

        if not place.get("lost_buffer"):  # once a buffer is lost, a replay would end at a different position
            loader, batches = self.open(place | {"loader": {}} if count else place)
            if replay.read(itertools.chain(batches, ended_early(count)), math.inf if has_state else None):
                return loader, batches, place
            if "stop" in job.gather(signals.reason()):
                raise replay.interrupted()
        job.say(
            "Warning: reading this epoch again takes too long, so the stream goes on from its own state. The "
            f"epoch loses what was in its buffers, up to {buffered * place['workers']:,} samples a rank."
        )
        return *self.open(place), place | {"lost_buffer": True}

    def after(self, done: int, last: int | None = None) -> Iterator[StepBatches]:
        job, sampler = self.job, self.sampler
        # If the stream does not split itself, every rank reads all of it and keeps every n-th batch.
        first, stride = (sampler.rank, sampler.ranks) if self.shared else (0, 1)

        def read_step(place: dict[str, Any]) -> tuple[list[Batch], dict[str, Any], PendingSum]:
            read = list(itertools.islice(batches, sampler.accumulation * stride))
            ended, ours = len(read) < sampler.accumulation * stride, read[first::stride]
            place = place | {"ended": ended, "loader": {} if ended else copy.deepcopy(loader.state_dict())}
            pending = self.group.start_sum(sum(batch.weight for batch in ours), len(ours))
            return ours + [Batch(None, 0) for _ in range(sampler.accumulation - len(ours))], place, pending

        job.mark("loading data", done + 1, slow=True)
        loader, batches, place = self.resume(self.place)
        ahead, place, pending = read_step(place)
        for step in range(done + 1, 2**62 if last is None else last + 1):
            with self.loading(step, slow=step == done + 1):
                if not pending.read()[1]:  # every rank's share has ended
                    job.mark("loading data", step, slow=True)
                    place = place | {"epoch": place["epoch"] + 1, "loader": {}, "ended": False}
                    place.pop("lost_buffer", None)
                    loader, batches = self.open(place)
                    ahead, place, pending = read_step(place)
                    if not pending.read()[1]:
                        raise InputError("the stream has ended, and gives nothing when it is started again")
                ours = self.weigh(ahead, pending.read()[0] * sampler.ranks / job.world_size)
                self.place = place
                ahead, place, pending = read_step(place)
            yield ours

    @functools.cache  # noqa: B019
    def first_samples(self, limit: int) -> Batches:
        """For validation. Every rank gets all of them, and then takes its share as from any dataset."""
        self.job.mark("validating", slow=True)
        ranks, whole = self.sampler.ranks, self.shared or self.sampler.ranks == 1
        count = limit or MOST_VALIDATED + 1

        def read() -> io.BytesIO:  # one buffer, since a worker sends each tensor as a file descriptor
            seed_everything(self.seed)
            first = list(itertools.islice(self.stream, count if whole else -(-count // ranks)))
            torch.save(first, saved := io.BytesIO())
            saved.seek(0)
            return saved

        samples = torch.load(in_worker(read), weights_only=False)
        if not whole:
            shares = dict(self.job.gather((self.sampler.rank, samples)))  # one for each data rank
            samples = [sample for share in shares.values() for sample in share]
        if not limit and len(samples) > MOST_VALIDATED:
            raise InputError(f"the validation stream has over {MOST_VALIDATED:,} samples: set --eval_samples")
        return Batches(self.job, samples, **self.options)

    def each_once(self, limit: int = 0) -> Iterator[Batch]:
        return self.first_samples(limit).each_once(limit)

    def passes(self, limit: int = 0) -> int:
        return self.first_samples(limit).passes(limit)


def ended_early(count: int) -> Iterator[Batch]:
    yield from ()
    raise InputError(
        f"the stream ends before the {count:,} batches that the checkpoint has read of this epoch. Resume "
        "with the data that the run was trained on."
    )


def seed_worker(numbers: tuple[int, ...], worker: int, by_worker: bool = True) -> None:
    seed_everything(*numbers, worker * by_worker)


def fingerprint(samples: list[Any]) -> str | None:
    """A hash of the samples that is the same in every process."""
    digest = hashlib.sha256()
    for leaf in tree_flatten(samples)[0]:
        leaf = leaf.double().numpy() if isinstance(leaf, torch.Tensor) else leaf
        if hasattr(leaf, "__array_interface__"):  # pictures too
            digest.update(np.asarray(leaf).tobytes())
        else:
            digest.update(re.sub(r" at 0x\w+", "", ascii(leaf)).encode())
    return digest.hexdigest() if samples else None
