"""Save, restore and verify the position in the training loaders of Epochs or Lightning."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from torch.utils.data import DistributedSampler

from multinode.checkpoint import rng_state
from multinode.cluster.job import Job
from multinode.data.order import Order
from multinode.data.reader import Reader, has_indices
from multinode.data.replay import Replay
from multinode.errors import InputError

# A worker's generators can be restored only by reading its batches again. Late in a long epoch, that could
# take the whole job, so after this many seconds the batches are skipped without being read.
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

    def __init__(
        self,
        job: Job,
        check_order: bool,
        seconds_left: Callable[[], float],
        reads_ahead: Callable[[], bool] = bool,
    ) -> None:
        """A caller that `reads_ahead` has fetched one batch more than it has trained."""
        self.job, self.check_order, self.reads_ahead = job, check_order, reads_ahead
        self.seconds_left = seconds_left
        self.orders: dict[int, Order] = collections.defaultdict(lambda: Order(job))
        self.readers: list[Reader] = []

    def follow(self, loaders: list[Any]) -> list[Reader]:
        """Wrap each loader in a Reader, which the caller iterates over in place of the loader."""
        self.readers = [Reader(one, self.orders[n], self.reads_ahead) for n, one in enumerate(loaders)]
        return self.readers

    def sizes(self, batches: float) -> dict[str, Any]:
        """Only a DistributedSampler gets a global batch, as its order is the same on any world size."""
        sampler, size = (getattr(self.readers[0].loader, name, None) for name in ("sampler", "batch_size"))
        known = len(self.readers) == 1 and size and isinstance(sampler, DistributedSampler)
        global_batch = sampler.num_replicas * size if known else None  # type: ignore[union-attr]
        return {"ranks": self.job.world_size, "batches": batches, "global batch": global_batch}

    def state_dict(self, batches: float) -> dict[str, Any]:
        return {"sizes": self.sizes(batches), "loaders": [reader.state_dict() for reader in self.readers]}

    def adapt(self, saved: dict[str, Any]) -> None:
        """Adapt the saved state to this job's ranks and data. Call this before resuming()."""
        ranks = saved["sizes"]["ranks"]
        other_ranks = ranks != self.job.world_size
        if len(saved["loaders"]) != len(self.readers):
            raise InputError(
                f"the checkpoint has {len(saved['loaders'])} training loaders, and not {len(self.readers)}"
            )
        for reader, own in zip(self.readers, saved["loaders"], strict=True):
            if "state" in own and other_ranks:
                raise InputError(
                    f"the checkpoint has the state of each rank's loader for {ranks} ranks, and this job has "
                    f"{self.job.world_size}. A loader with state_dict() resumes only on as many ranks."
                )
            own["running"] = own.get("running") and getattr(reader.loader, "persistent_workers", False)
            present, order = reader.generators(), reader.order
            other = any(self.job.gather(own.get("samples") != reader.samples())) or other_ranks
            for moment in (own.get(name, {}) for name in MOMENTS):
                moment["generators"] = rng_state.separate(
                    self.job, ranks, moment.get("generators", {}), present
                )
                if other:
                    moment["order"] = order.still_valid(reader.loader, moment.get("order", {}))

    def same_share(
        self, trained: int, old: dict[str, Any], new: dict[str, Any], accumulation: int = 1
    ) -> int:
        """Convert `trained` batches at the `old` sizes to the same share of an epoch at the `new` ones."""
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
                own["count"] = count and (count - 1) % (reader.length() or count) + 1
                own["order"] = own["batch"] = None  # these checksums belong to the old position
            if "state" in own or (epoch_is_over and not has_indices(reader.loader)):
                own |= {"count": 0, "batch": None}
        # The generators of persistent workers have run on through all earlier epochs.
        with_workers = [own for one, own in pairs if has_indices(one.loader) and one.loader.num_workers]
        read = [own for own in with_workers if "now" in own and not own["running"] and not epoch_is_over]
        if not self.replay(pairs, read):
            self.replay(pairs, read := [])
        problems = {reader.problem(own) for reader, own in pairs}
        if len(read) < len(with_workers) and not epoch_is_over:
            problems.add("workers")
        may_stop = self.check_order and not epoch_is_over and saved["sizes"] == self.sizes(batches)
        if "sampler" in problems and not may_stop:
            problems = problems - {"sampler"} | {"order"}
        self.report(set().union(*self.job.gather(problems)))
        for reader, own in pairs:
            reader.to_repeat = {"read ahead": own["read ahead"]} if "read ahead" in own else {}
        try:
            yield
        finally:
            for reader, own in pairs:
                reader.finish_resuming(own)

    def replay(self, pairs: list[tuple[Reader, dict[str, Any]]], read: list[dict[str, Any]]) -> bool:
        """Open the loaders and pass the trained batches. Those in `read` load them, and skip no indices."""
        self.job.mark("loading data", slow=True)
        opened = [reader.reopen(own, skip=not any(own is one for one in read)) for reader, own in pairs]
        for batches, count in opened:  # a sampler may draw its order only when the first batch is read
            if count:
                next(batches, None)
        left = [itertools.islice(batches, max(count - 1, 0)) for batches, count in opened]
        replay = Replay(self.job, sum(max(count - 1, 0) for _, count in opened), self.seconds_left)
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
