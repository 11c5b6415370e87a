"""A user's loop over epochs and batches, which stops and resumes in the middle of an epoch."""

import contextlib
import copy
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from multinode.checkpoint import Checkpoints, draws, generators
from multinode.checkpoint.state import State, sharded_entries
from multinode.data import loaders, stream_replay
from multinode.errors import InputError

T = TypeVar("T")
ENTRY = "place in the epoch"  # of the state; it has a dictionary for each rank


class Epochs:
    """`for epoch in epochs:`, and inside it `for number, batch in epochs.enumerate(loader):`.

    It restores `state`, and saves it when that is due, after `every` steps, and at the end. After a signal it
    saves, requeues the job if that was USR1, and exits.
    """

    def __init__(self, checkpoints: Checkpoints, state: State, count: int, *, every: int = 0) -> None:
        if min(count, every) < 0:
            raise InputError(f"count={count}, every={every}: expected 0 or more")
        self.checkpoints, self.job, self.state = checkpoints, checkpoints.job, state
        self.count, self.every = count, every
        state[ENTRY] = []
        checkpoints.restore(state)
        self.saved: list[dict[str, Any]] = state.pop(ENTRY)  # empty once the job has found its place
        self.epoch = self.saved[0]["epoch"] if self.saved else 0
        self.trained = 0  # batches of this epoch
        self.loader: Any = None  # this epoch's
        self.noted: dict[str, Any] = {}  # the generators at those moments that a resumed job must repeat
        self.first = True  # whether the next step is this job's first, which may compile
        self.accumulating = False  # whether gradients wait for an optimizer's step, which a save would lose

    def __iter__(self) -> Iterator[int]:
        job = self.job
        job.stop.move_to(last=math.inf)
        job.begin_loop()
        hook = register_optimizer_step_post_hook(self.note_optimizer_step)
        try:
            if self.saved:
                self.repeat("epoch begins")
            while self.epoch < self.count:
                job.mark("loading data", slow=True)
                self.loader = None
                self.note("epoch begins")
                yield self.epoch
                if self.loader is None:
                    raise InputError("each epoch must take its batches from epochs.enumerate(loader)")
                self.epoch, self.trained = self.epoch + 1, 0
            job.stop.move_to(last=job.step)
            if self.loader is not None:
                self.note("epoch begins")  # the next one, should the run be given more
                self.note("loader opens")
                self.save()
        finally:
            hook.remove()
            job.end_loop()

    def enumerate(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """The batches that this epoch has left, with the numbers that enumerate(loader) gives them."""
        if self.loader is not None:
            raise InputError("epochs.enumerate() is for one loader in an epoch. Loop over others directly.")
        job, self.loader = self.job, loader
        has_optimizer = any(isinstance(value, Optimizer) for value in self.state.values())
        if self.saved:
            batches = self.resume()
        else:
            self.note("loader opens")
            batches = iter(loader)
        try:
            for batch in batches:
                if self.accumulating:
                    job.mark("training")
                else:
                    job.begin_step(job.step + 1, slow=self.first)
                self.first, self.accumulating = False, has_optimizer
                self.trained += 1
                yield self.trained - 1, batch
                if not self.accumulating:
                    self.end_step()
                job.mark("loading data")
            job.mark("validating")
        finally:  # also after a break
            job.allow_slow_work()

    def note_optimizer_step(self, *_: Any) -> None:
        self.accumulating = False

    def end_step(self) -> None:
        job = self.job
        if job.interrupted or self.checkpoints.due or (self.every and job.step % self.every == 0):
            self.save()
        if job.interrupted:  # this exits, so that what follows the loop never takes half an epoch for a whole
            job.finish()
            sys.exit(0)

    def note(self, moment: str) -> None:
        self.noted[moment] = {
            "global": generators.capture(self.job.device),
            "loader": [generator.get_state() for generator in loaders.generators_of(self.loader)],
        }

    def save(self) -> None:
        self.note("step ends")
        place = {"epoch": self.epoch, "trained": self.trained, "sizes": self.sizes(), **self.noted}
        if loaders.has_state(self.loader):
            place["state"] = self.loader.state_dict()
        with self.job.phase("saving", slow=True):
            places = self.job.group.gather_on_rank_0(place)
            self.checkpoints.save(self.job.step, {**self.state, ENTRY: places})

    def sizes(self) -> dict[str, Any]:
        batches: float = math.inf
        with contextlib.suppress(TypeError):  # a stream may have no length
            batches = len(self.loader)
        global_batch = loaders.global_batch_size([self.loader])
        return {"ranks": self.job.world_size, "batches": batches, "global batch": global_batch}

    # Resuming

    def repeat(self, moment: str) -> None:
        """Set the generators to what they were at that moment."""
        draws.restore(self.job, [rank[moment]["global"] for rank in self.saved], self.job.step)
        own = self.saved[self.job.rank % len(self.saved)][moment]["loader"]
        for generator, state in zip(loaders.generators_of(self.loader), own, strict=False):
            generator.set_state(state)

    def resume(self) -> Iterator[Any]:
        self.trained = self.find_place()
        if self.saved[0]["trained"]:
            # The script has begun this epoch a second time, and may have reset a sum or stepped a scheduler.
            path = self.checkpoints.folder.at(self.job.step)
            self.checkpoints.read_into(self.state, sharded_entries(self.state), path)
            batches = self.reopen()
            self.repeat("step ends")
        else:
            batches = self.open_next_epoch()
        self.saved = []
        return batches

    def find_place(self) -> int:
        trained, old, new = self.saved[0]["trained"], self.saved[0]["sizes"], self.sizes()
        if old["ranks"] == new["ranks"] and (old == new or not trained):
            return trained
        if "state" in self.saved[0]:
            raise InputError(
                f"the loader's state was saved by {old['ranks']} ranks, with {old['batches']} batches in an "
                f"epoch. It cannot go on with {new['ranks']} ranks and {new['batches']} batches."
            )
        if trained in (0, old["batches"]):
            return trained and new["batches"]
        place, exact = loaders.same_place(trained, 1, old, new)
        if not exact:
            self.job.say(loaders.about_the_same_place(trained, place, old, new))
        return place

    def load_loaders_state(self) -> None:
        self.loader.load_state_dict(copy.deepcopy(self.saved[self.job.rank]["state"]))

    def open_next_epoch(self) -> Iterator[Any]:
        """For a finished run that has been given more epochs."""
        with generators.preserved():
            if "state" in self.saved[0]:
                self.load_loaders_state()
            if getattr(self.loader, "persistent_workers", False):
                iter(self.loader)  # starting the workers draws a number, which later epochs do not
            self.repeat("loader opens")  # only the loader's own generators keep this
        self.note("loader opens")
        return iter(self.loader)

    def reopen(self) -> Iterator[Any]:
        """An iterator that has passed the trained batches."""
        job, loader = self.job, self.loader
        if "state" in self.saved[0]:
            self.load_loaders_state()
            return self.open()
        indexed = loaders.has_indices(loader)
        # The generators of persistent workers have run on through all earlier epochs.
        if not indexed or (loader.num_workers and not (loader.persistent_workers and self.epoch)):
            job.say(f"Reading {self.trained:,} batches again, to find the place in the data.")
            seconds = min(loaders.REPLAY_SECONDS, stream_replay.half_the_time_left(job))
            batches = self.open()
            if all(job.gather(self.read(batches, seconds if indexed else math.inf))):
                return batches
            if not indexed:
                raise stream_replay.interrupted(self.trained)
        if loader.num_workers:
            job.say(loaders.OTHER_AUGMENTATION)
        with loaders.skipping(loader, max(self.trained - 1, 0), self.epoch > 0):
            batches = self.open()
        if self.trained:
            next(batches)  # a sampler draws its order only when the first batch is read
        return batches

    def open(self) -> Iterator[Any]:
        self.repeat("loader opens")
        self.note("loader opens")
        return iter(self.loader)

    def read(self, batches: Iterator[Any], seconds: float) -> bool:
        """Pass the trained batches, unless `seconds` are over or a signal comes."""
        deadline = stream_replay.Deadline(seconds)
        for number in range(self.trained):
            next(batches, None)
            self.job.mark("loading data", slow=True)
            if deadline.missed((number + 1) / self.trained):
                return False
        return True
