"""A user's loop over epochs and batches, which stops and resumes in the middle of an epoch."""

import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from multinode.checkpoint import Checkpoints, PerRank, extras, generators, load, rng_state
from multinode.checkpoint.state import State
from multinode.cluster.job import parts_of
from multinode.data.loaders import Place
from multinode.data.reader import Reader, others_under_way
from multinode.errors import InputError

T = TypeVar("T")
ENTRY = "place in the epoch"  # in each rank's file of a checkpoint


class Epochs:
    """`for epoch in epochs:`, and inside it `for number, batch in epochs.enumerate(loader):`.

    Epochs restores `state`, and saves it when the clock asks, every `every` steps, and at the end. After a
    signal it saves, requeues the job if the signal was USR1, and exits. With check_order=False, a resumed job
    only warns if the sampler gives another order.
    """

    def __init__(
        self, checkpoints: Checkpoints, state: State, count: int, *, every: int = 0, check_order: bool = True
    ) -> None:
        if min(count, every) < 0:
            raise InputError(f"count={count}, every={every}: expected 0 or more")
        self.checkpoints, self.job, self.state = checkpoints, checkpoints.job, state
        self.steps, self.phases = parts_of(self.job).steps, parts_of(self.job).phases
        self.count, self.every = count, every
        self.place = Place(self.job, check_order, self.steps.seconds_left)
        checkpoints.restore(state)
        self.path = checkpoints.latest()
        # The saved place in the epoch, which is emptied once the loader has resumed.
        self.saved = read_place(self.path, self.job.rank) if self.path else {}
        self.trainable = {name: weight.requires_grad for name, weight in parameters(state).items()}
        self.freeze_as(self.saved)
        self.epoch = self.saved.get("epoch", 0)
        self.trained = 0  # batches of this epoch
        self.reader: Reader | None = None  # of this epoch's loader
        self.at_start: dict[str, Any] = {}  # the generators as this epoch began
        self.first = True  # whether the next step is this job's first, which may compile
        self.in_step = self.has_saved = False
        self.accumulating = False  # whether gradients wait for an optimizer's step, which a save would lose

    def __iter__(self) -> Iterator[int]:
        job = self.job
        self.steps.move_to(last=math.inf)
        self.steps.begin_loop()
        hook = register_optimizer_step_post_hook(self.note_optimizer_step)
        try:
            if self.saved:
                rng_state.restore(job, self.saved["sizes"]["ranks"], self.saved["at start"])
            while self.epoch < self.count:
                job.mark("loading data", slow=True)
                self.reader, self.at_start = None, generators.capture(job.device)
                yield self.epoch
                if self.reader is None:
                    raise InputError("each epoch must take its batches from epochs.enumerate(loader)")
                self.epoch, self.trained = self.epoch + 1, 0
            self.steps.move_to(last=job.step)
            if self.reader is not None:
                # If the run is given more epochs later, the first of them starts from these generators.
                self.at_start = generators.capture(job.device)
                self.save(begun=False)
        finally:
            hook.remove()
            self.steps.end_loop()

    def enumerate(self, loader: Iterable[T]) -> Iterator[tuple[int, T]]:
        """The batches that this epoch has left, with the numbers that enumerate(loader) gives them."""
        if self.reader is not None:
            raise InputError("epochs.enumerate() is for one loader in an epoch. Loop over others directly.")
        job, (self.reader,) = self.job, self.place.follow([loader])
        has_optimizer = any(isinstance(value, Optimizer) for value in self.state.values())
        batches = self.resume(self.reader) if self.saved else iter(self.reader)
        try:
            if self.in_step and not self.accumulating:  # optimizer.step() came after the last epoch's batches
                self.steps.vote_again()  # that step took a whole epoch, so its first vote is stale
                self.end_step()
            for batch in batches:
                if self.accumulating:
                    job.mark("training")
                else:
                    self.steps.begin(job.step + 1, slow=self.first)
                self.first, self.in_step, self.accumulating = False, True, has_optimizer
                self.trained += 1
                yield self.trained - 1, batch
                if not self.accumulating:
                    self.end_step()
                job.mark("loading data")
            job.mark("validating")
        finally:  # also after a break
            self.phases.allow_slow_work()

    def note_optimizer_step(self, *_: Any) -> None:
        self.accumulating = False

    def end_step(self) -> None:
        end, self.in_step = self.steps.end_of_step(self.every), False
        if end.save:
            self.save(begun=True)
        if end.interrupted:  # exit, so that the code after the loop never treats half an epoch as a whole one
            self.job.finish()
            sys.exit(0)

    def batches(self) -> float:
        assert self.reader is not None
        return self.reader.length() or math.inf

    def save(self, begun: bool) -> None:
        """The epoch has `begun` if the script's lines before its inner loop have run."""
        with self.phases.during("saving", slow=True):
            if begun and not self.has_saved:
                self.warn_of_other_loaders()
            place = {"epoch": self.epoch, "trained": self.trained, "begun": begun, "at start": self.at_start}
            now = {name: weight.requires_grad for name, weight in parameters(self.state).items()}
            place["requires_grad"] = dict(now.items() - self.trainable.items())  # what training has changed
            place |= self.place.state_dict(self.batches())
            self.checkpoints.save(self.job.step, {**self.state, ENTRY: PerRank(place)})

    def warn_of_other_loaders(self) -> None:
        assert self.reader is not None
        self.has_saved = True
        if names := others_under_way(self.reader.loader):
            self.job.say(
                f"Warning: a second loader, over a {min(names)}, is partly read, and a resumed job would "
                "begin it again. To keep both places, give epochs.enumerate() a zip() of the two."
            )

    def freeze_as(self, place: dict[str, Any]) -> None:
        """Restore requires_grad, since a line such as `if epoch == 2: unfreeze()` does not run again."""
        for name, weight in parameters(self.state).items():
            if name in place.get("requires_grad", {}):
                weight.requires_grad_(place["requires_grad"][name])

    def resume(self, reader: Reader) -> Iterator[Any]:
        assert self.path
        saved, self.saved = self.saved, {}
        # The epoch's opening lines ran twice, and may have reset a sum or stepped a scheduler.
        if saved["begun"]:
            load.read_state(self.state, self.path, self.job, again=True)
            self.freeze_as(saved)
        self.place.adapt(saved)
        (own,), old, self.trained = saved["loaders"], saved["sizes"], saved["trained"]
        if not saved["begun"]:
            reader.go_on_after(own)
            return iter(reader)
        if old["batches"] != self.batches():  # a sampler's length may follow from its state
            reader.restore({"order": own["now"].get("order")})
        if moved := old != (new := self.place.sizes(self.batches())):
            if "state" in own:
                raise InputError(
                    f"the loader's state was saved with {old['batches']} batches in an epoch, so it cannot "
                    f"go on with {new['batches']}."
                )
            if self.trained in (0, old["batches"]):
                self.trained = self.trained and new["batches"]
            else:
                self.trained = self.place.same_share(self.trained, old, new)
        with self.place.resuming(saved, new["batches"], self.trained if moved else None):
            return iter(reader)


def parameters(state: State) -> dict[str, nn.Parameter]:
    modules = {entry: value for entry, value in state.items() if isinstance(value, nn.Module)}
    return {name: p for entry, module in modules.items() for name, p in module.named_parameters(entry)}


def read_place(checkpoint: Path, rank: int) -> dict[str, Any]:
    if place := extras.of_rank(checkpoint, rank)[0].get(ENTRY):
        return dict(place)
    if not (places := extras.shared(checkpoint).get(ENTRY)):
        raise InputError(f"{checkpoint} was not saved by Epochs, so it has no place in an epoch")
    old = places[rank % len(places)]  # format 2 keeps every rank's place in one list
    own = {"count": old["trained"], "running": old["epoch"] > 0} | {
        key: old[key] for key in old.keys() & {"state"}
    }
    for name, moment in ("opens", old["loader opens"]), ("now", old["step ends"]):
        own[name] = {"generators": moment["global"] | dict(enumerate(moment["loader"]))}
    return old | {"begun": old["trained"] > 0, "at start": old["epoch begins"]["global"], "loaders": [own]}
