"""A place in someone else's DataLoaders, for Epochs and Lightning. This file uses private names of torch.

An epoch's order and its workers' seeds are drawn when the loader is opened, and at its first batch. So the
generators and the samplers are noted at those moments, and a resumed job opens the loader with the same ones.
"""

import array
import collections
import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from multinode.checkpoint import draws, generators
from multinode.checkpoint.packing import checksum
from multinode.cluster.job import Job
from multinode.data.order import SOME, Order, length_of
from multinode.data.replay import Replay
from multinode.errors import InputError

# Only reading its batches again brings a worker's generators to where they were. For late steps of a long
# epoch that could take a job's whole time, so after this many seconds the batches are skipped unread.
REPLAY_SECONDS = 120
MOMENTS = ("opens", "first batch", "read ahead", "now")
WARNINGS = {
    "workers": "The loader goes on with the right samples. If its workers augment them at random, they draw "
    "other numbers than in an unbroken run.",
    "order": "Warning: the sampler gives another order than before the stop, so samples may be repeated or "
    "left out.",
    "batch": "Warning: the epoch's first batch is not what it was before the stop. If that is not just an "
    "augmentation with a generator of its own, the data or their order have changed, and samples may be "
    "repeated or left out.",
}


class Place:
    """All ranks make each call together, except for follow() and state_dict()."""

    def __init__(self, job: Job, check_order: bool, reads_ahead: Callable[[], bool] = bool) -> None:
        """A caller that `reads_ahead` has fetched one batch more than it has trained."""
        self.job, self.check_order, self.reads_ahead = job, check_order, reads_ahead
        self.orders: dict[int, Order] = collections.defaultdict(lambda: Order(job))
        self.readers: list[Reader] = []

    def follow(self, loaders: list[Any]) -> list["Reader"]:
        """What the caller iterates over in place of these loaders."""
        self.readers = [Reader(one, self.orders[n], self.reads_ahead) for n, one in enumerate(loaders)]
        return self.readers

    def sizes(self, batches: float) -> dict[str, Any]:
        """Only a DistributedSampler takes the samples in the same order on any number of ranks."""
        sampler, size = (getattr(self.readers[0].loader, name, None) for name in ("sampler", "batch_size"))
        known = len(self.readers) == 1 and size and isinstance(sampler, DistributedSampler)
        global_batch = sampler.num_replicas * size if known else None  # type: ignore[union-attr]
        return {"ranks": self.job.world_size, "batches": batches, "global batch": global_batch}

    def state_dict(self, batches: float) -> dict[str, Any]:
        return {"sizes": self.sizes(batches), "loaders": [reader.state_dict() for reader in self.readers]}

    def adapt(self, saved: dict[str, Any]) -> None:
        """Make what was saved fit this job's ranks and data. Call this first."""
        ranks = saved["sizes"]["ranks"]
        if len(saved["loaders"]) != len(self.readers):
            raise InputError(
                f"the checkpoint has {len(saved['loaders'])} training loaders, and not {len(self.readers)}"
            )
        for reader, own in zip(self.readers, saved["loaders"], strict=True):
            if "state" in own and ranks != self.job.world_size:
                raise InputError(
                    f"the checkpoint has the state of each rank's loader for {ranks} ranks, and this job has "
                    f"{self.job.world_size}. A loader with state_dict() resumes only on as many ranks."
                )
            own["running"] = own.get("running") and getattr(reader.loader, "persistent_workers", False)
            present, order = reader.generators(), reader.order
            other = any(
                self.job.gather(ranks != self.job.world_size or own.get("samples") != reader.samples())
            )
            for moment in (own.get(name, {}) for name in MOMENTS):
                moment["generators"] = draws.separate(self.job, ranks, moment.get("generators", {}), present)
                if other:
                    moment["order"] = order.still_valid(reader.loader, moment.get("order", {}))

    def same_share(
        self, trained: int, old: dict[str, Any], new: dict[str, Any], accumulation: int = 1
    ) -> int:
        """How many batches make the same share of the epoch now."""
        if same_order := bool(old["global batch"] and new["global batch"]):
            place = Fraction(trained * old["global batch"], new["global batch"])
        elif math.inf not in (old["batches"], new["batches"]):
            place = Fraction(trained * new["batches"], old["batches"])
        else:  # a stream, which the ranks are taken to divide among themselves
            place = Fraction(trained * old["ranks"], new["ranks"])
        batches = int(min(place, new["batches"] - 1) // accumulation * accumulation)
        if not same_order or batches != place:
            self.job.say(
                f"Warning: {old['ranks']} ranks had trained {trained:,} batches of this epoch, and these "
                f"{new['ranks']} go on after batch {batches:,}, which is about the same share of it. So this "
                "epoch may repeat some samples, or leave some out."
            )
        return batches

    @contextlib.contextmanager
    def resuming(
        self, saved: dict[str, Any], batches: float, count: int | None = None, epoch_is_over: bool = False
    ) -> Iterator[None]:
        """In this block, iter() of each reader goes on after the trained batches, or else after `count`."""
        pairs = list(zip(self.readers, saved["loaders"], strict=True))
        for reader, own in pairs:
            if count is not None:  # a shorter loader may have begun again
                own |= {
                    "count": count and (count - 1) % (reader.length() or count) + 1,
                    "order": 0,
                    "batch": 0,
                }
            if "state" in own or (epoch_is_over and not has_indices(reader.loader)):
                own |= {"count": 0, "batch": 0}
        # The generators of persistent workers have run on through all earlier epochs.
        with_workers = [
            own for reader, own in pairs if has_indices(reader.loader) and reader.loader.num_workers
        ]
        read = [own for own in with_workers if "now" in own and not own["running"] and not epoch_is_over]
        if not self.replay(pairs, read):
            self.replay(pairs, read := [])
        problems = {reader.problem(own) for reader, own in pairs}
        if len(read) < len(with_workers) and not epoch_is_over:
            problems.add("workers")
        if "sampler" in problems and (
            epoch_is_over or not self.check_order or saved["sizes"] != self.sizes(batches)
        ):
            problems = problems - {"sampler"} | {"order"}
        self.report(set().union(*self.job.gather(problems)))
        for reader, own in pairs:
            reader.to_repeat = {"read ahead": own["read ahead"]} if "read ahead" in own else {}
        try:
            yield
        finally:
            for reader, own in pairs:
                reader.finish_resuming(own)

    def replay(self, pairs: list[tuple["Reader", dict[str, Any]]], read: list[dict[str, Any]]) -> bool:
        """Open the loaders, and pass the trained batches. Those in `read` are not skipped by index."""
        self.job.mark("loading data", slow=True)
        opened = [reader.reopen(own, skip=not any(own is one for one in read)) for reader, own in pairs]
        for batches, count in opened:  # a sampler may draw its order only when the first batch is read
            if count:
                next(batches, None)
        left = [itertools.islice(batches, max(count - 1, 0)) for batches, count in opened]
        replay = Replay(self.job, sum(max(count - 1, 0) for _, count in opened))
        return replay.read(itertools.chain(*left), REPLAY_SECONDS if read else None)

    def report(self, problems: set[str | None]) -> None:
        if "sampler" in problems:
            raise InputError(
                "the sampler gives another order than before the stop, so this epoch would repeat some "
                "samples and leave others out. Let the order follow from a seed and the epoch's number, or "
                "from numbers and generators that are attributes of the sampler. To go on all the same, "
                "pass check_order=False to Epochs or Autosave."
            )
        for problem, warning in WARNINGS.items():
            if problem in problems:
                self.job.say(warning)


class Reader:
    """Stands for one loader, and notes what it takes to open it again as it was last opened."""

    def __init__(self, loader: Any, order: Order, reads_ahead: Callable[[], bool]) -> None:
        self.loader, self.order, self.reads_ahead = loader, order, reads_ahead
        self.noted: dict[str, Any] = {}
        self.count = 0  # of the batches that were fetched or skipped
        self.indices = Indices(None)
        self.to_repeat: dict[str, Any] = {}  # the moments that a resumed job has yet to reach
        self.reopened: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        batches, self.reopened = self.reopened, None
        return batches or self.open(Indices(sampler_of(self.loader)))

    def length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream may have none
            return len(self.loader)
        return None

    def samples(self) -> int:
        return length_of(getattr(self.loader, "dataset", self.loader))

    def open(self, indices: "Indices") -> Iterator[Any]:
        self.noted, self.count, self.indices = {"running": has_running_workers(self.loader)}, 0, indices
        self.reach("opens")
        with sampling(self.loader, indices):
            batches = iter(self.loader)
        return map(self.fetch, itertools.repeat(batches))

    def fetch(self, batches: Iterator[Any]) -> Any:
        if self.reads_ahead():
            self.reach("read ahead")
            self.noted |= self.progress()
        if not self.count and not self.indices.sums:
            self.reach("first batch")
        batch = next(batches)
        if not self.count:
            self.noted["batch"], self.count = checksum(batch, SOME), self.indices.skipped
        self.count += 1
        return batch

    def reach(self, moment: str) -> None:
        self.restore(self.to_repeat.pop(moment, {}))
        order = self.order.capture(self.loader) if moment != "read ahead" else {}  # that comes at every batch
        self.noted[moment] = {"generators": self.generators(), "order": order}

    def generators(self) -> dict[Any, Any]:
        own = {number: generator.get_state() for number, generator in enumerate(generators_of(self.loader))}
        return generators.capture(self.order.job.device) | own

    def restore(self, moment: dict[str, Any]) -> None:
        if moment.get("order"):
            self.order.restore(self.loader, moment["order"])
        if "torch" in (saved := moment.get("generators", {})):
            generators.restore(saved, self.order.job.device)
        for number, generator in enumerate(generators_of(self.loader)):
            if number in saved:
                generator.set_state(saved[number])

    def progress(self) -> dict[str, Any]:
        state = {"state": copy.deepcopy(self.loader.state_dict())} if has_state(self.loader) else {}
        return state | {"count": self.count, "order": self.indices.checksum(self.count)}

    def state_dict(self) -> dict[str, Any]:
        self.reach("now")
        state = self.noted | ({} if self.reads_ahead() else self.progress())
        for name in state.keys() & MOMENTS:
            order = {path: one for path, one in state[name]["order"].items() if path in self.order.changed}
            state[name] = state[name] | {"order": order}
        return state | {"samples": self.samples(), "drawn": len(self.indices.sums)}

    def prepare(self, saved: dict[str, Any], running: bool) -> None:
        """Starting persistent workers draws a number, which later epochs do not."""
        if "state" in saved:
            self.loader.load_state_dict(copy.deepcopy(saved["state"]))
        elif getattr(self.loader, "persistent_workers", False):
            self.loader._iterator = None
            if running:
                with generators.preserved(), sampling(self.loader, ()):
                    iter(self.loader)

    def reopen(self, saved: dict[str, Any], skip: bool) -> tuple[Iterator[Any], int]:
        """The batches, and how many of them must be read to pass the trained ones."""
        count = saved["count"]
        self.prepare(saved, saved["running"])
        self.to_repeat = {name: saved[name] for name in ("opens", "first batch") if name in saved}
        self.reopened = self.open(Indices(sampler_of(self.loader), count, skip))
        return self.reopened, count - self.indices.skipped

    def problem(self, saved: dict[str, Any]) -> str | None:
        if saved.get("order") and saved["order"] != self.indices.checksum(saved["count"]):
            # If it draws every batch from the global generators, as training does, it goes on where it was.
            return "order" if len(self.indices.global_draws) > 1 else "sampler"
        differs = saved.get("batch") and saved["batch"] != self.noted.get("batch", saved["batch"])
        return "batch" if differs and not saved["running"] else None

    def finish_resuming(self, saved: dict[str, Any]) -> None:
        # Another number of workers has drawn another number of indices ahead, and keeps the sampler as it is.
        as_far = saved.get("drawn") == len(self.indices.sums) and "state" not in saved
        self.restore(saved.get("now", {}) | ({} if as_far else {"order": {}}))
        self.to_repeat = {}

    def go_on_after(self, saved: dict[str, Any]) -> None:
        """For an epoch that has begun since. Only what reading the last one has changed is put back."""
        self.prepare(saved, running=True)
        now, opens = saved["now"], saved.get("opens", {}).get("order", {})
        order = {p: one for p, one in now.get("order", {}).items() if checksum(one) != checksum(opens.get(p))}
        own = {key: state for key, state in now["generators"].items() if isinstance(key, int)}
        self.restore({"generators": own, "order": order})


class Indices:
    """Takes the place of a loader's sampler, to keep a checksum of what it gives."""

    def __init__(self, sampler: Any, trained: int = 0, skip: bool = False) -> None:
        """With `skip`, it leaves out the `trained` batches, except for the first."""
        self.sampler, self.trained, self.skip = sampler, trained, skip
        self.skipped = 0  # stays 0 if the loader, being of another class, does not ask for its indices
        self.sums = array.array("q")  # each of all batches up to that one
        self.global_draws: set[int] = set()  # the generators after the first and the last trained batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        self.skipped = max(self.trained - 1, 0) * self.skip
        return self.leave_out(map(self.add, self.sampler))

    def leave_out(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self.skipped:
            first = [
                copy.copy(batch) for batch in itertools.islice(batches, 1)
            ]  # a sampler may reuse its list
            collections.deque(itertools.islice(batches, self.skipped), maxlen=0)
            yield from first
        yield from batches

    def add(self, batch: Any) -> Any:
        numbers = batch
        if isinstance(batch, list):
            with contextlib.suppress(TypeError):  # this is much quicker for tensors and numpy's numbers
                numbers = list(map(operator.index, batch))
        self.sums.append(checksum([self.checksum(len(self.sums)), numbers]))
        if self.trained and len(self.sums) in (1, self.trained):
            self.global_draws.add(checksum(generators.capture(generators.CPU)))
        return batch

    def checksum(self, count: int) -> int:
        """Of the first `count` batches, or 0 if that is not known."""
        return self.sums[count - 1] if 0 < count <= len(self.sums) else 0


@contextlib.contextmanager
def sampling(loader: Any, sampler: Any) -> Iterator[None]:
    """An iterator that is made in this block takes its indices from `sampler`, if it takes any."""

    def use(one: Any) -> None:
        if has_indices(loader):
            # DataLoader forbids a plain assignment, and keeps the iterator of persistent workers.
            vars(loader)["sampler" if loader.batch_sampler is None else "batch_sampler"] = one
            if has_running_workers(loader):
                loader._iterator._index_sampler = one

    own = sampler_of(loader)
    use(sampler)
    try:
        yield
    finally:
        use(own)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def has_indices(loader: Any) -> bool:
    """Whether batches can be left out without reading them."""
    return isinstance(loader, DataLoader) and not (
        has_state(loader) or isinstance(loader.dataset, IterableDataset)
    )


def has_running_workers(loader: Any) -> bool:
    return bool(
        getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None
    )


def sampler_of(loader: Any) -> Any:
    return loader._index_sampler if has_indices(loader) else None


def generators_of(loader: Any) -> list[torch.Generator]:
    batches = getattr(loader, "batch_sampler", None)
    owners = [loader, getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)]
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]
