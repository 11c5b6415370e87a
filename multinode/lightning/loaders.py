"""Where a Trainer stands in its training data. This file uses Lightning's private names for its fetcher."""

import contextlib
import copy
import itertools
import math
from typing import Any

import torch

from multinode.checkpoint import generators
from multinode.cluster.job import Job
from multinode.data import loaders, stream_replay
from multinode.data.loaders import has_indices, has_state
from multinode.lightning import other_ranks, position


class DataPosition:
    """An epoch's order and its workers' seeds are drawn when its iterator is made, and at its first batch.

    So this notes the generators at those moments, and a resumed job opens the loaders with the same ones.
    """

    def __init__(self, job: Job, trainer: Any) -> None:
        self.job, self.loop = job, trainer.fit_loop
        self.noted: dict[str, Any] = {}  # of this epoch
        self.setup: dict[str, Any] = {}  # of the last call to train_dataloader(), which may draw samples
        self.saved_ranks = job.world_size  # those that wrote the checkpoint that this job resumes

    @property
    def loaders(self) -> list[Any]:
        return list(self.loop._combined_loader.flattened)

    @property
    def reads_ahead(self) -> bool:
        """Lightning reads one batch ahead if the data has no length, to know which is the last."""
        return self.loop._data_fetcher.length is None and hasattr(self.loop._data_fetcher, "batches")

    def loader_generators(self) -> list[torch.Generator]:
        return [generator for loader in self.loaders for generator in loaders.generators_of(loader)]

    def capture(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in self.loader_generators()]
        return {"global": generators.capture(self.job.device), "loaders": own}

    def restore_generators(self, moment: str) -> None:
        if captured := self.noted.get(moment):
            generators.restore(captured["global"], self.job.device)
            for generator, state in zip(self.loader_generators(), captured["loaders"], strict=False):
                generator.set_state(state)

    def repeat_setup(self, saved: dict[str, Any]) -> None:
        self.setup = saved.get("setup", {})
        self.saved_ranks = saved["sizes"]["ranks"] if "sizes" in saved else self.job.world_size

    def note_setup(self) -> None:
        if self.loop._combined_loader is None and self.setup:  # the job resumes
            saved, present = self.setup["generators"], generators.capture(self.job.device)
            self.setup["generators"] = other_ranks.own_generators(self.job, self.saved_ranks, saved, present)
            generators.restore(self.setup["generators"], self.job.device)
        elif self.loop._combined_loader is None or self.loop._should_reload_train_dl:
            self.setup = {
                "generators": generators.capture(self.job.device),
                "epoch": self.loop.trainer.current_epoch,
            }

    def note_iterator(self) -> None:
        self.noted = {"iterator": self.capture()}

    def note_epoch(self) -> None:
        if self.loop.trainer.current_epoch:  # the first epoch's iterator is made when the data is set up
            self.note_iterator()

    def note_batch(self) -> None:
        """Call this before Lightning fetches a batch."""
        if "first batch" not in self.noted:
            self.noted["first batch"] = self.capture()
        if self.reads_ahead:  # after this fetch, the loaders are one batch further than the training
            self.noted |= {"read ahead": self.capture(), "states": self.states()}

    def states(self) -> list[dict[str, Any]]:
        return copy.deepcopy(self.loop._combined_loader._state_dicts())

    def sizes(self) -> dict[str, Any]:
        return {
            "ranks": self.job.world_size,
            "batches": self.loop.trainer.num_training_batches,
            "global batch": loaders.global_batch_size(self.loaders),
        }

    def state_dict(self) -> dict[str, Any]:
        state = self.noted | {"step": self.capture(), "setup": self.setup, "sizes": self.sizes()}
        if not self.reads_ahead:
            state |= {"states": self.states(), "batches": self.loop._data_fetcher.fetched}
        return state

    def resume(self, saved: dict[str, Any], epoch_is_over: bool) -> None:
        """Go on after the trained batches of this epoch, with the generators of that moment."""
        self.noted, trainer = dict(saved), self.loop.trainer
        if "setup" in saved:
            self.loop._last_train_dl_reload_epoch = saved["setup"].get("epoch", 0)
        if "sizes" in saved and saved["sizes"]["ranks"] != self.job.world_size:
            self.separate_generators(saved["sizes"]["ranks"])
            self.move_to_same_share(saved["sizes"], epoch_is_over)
        if not epoch_is_over:
            # A training_step() that takes the iterator may read several batches.
            count = self.noted.get("batches", position.trained_batches(trainer))
            self.go_to_batch(min(count, trainer.num_training_batches - 1))
        elif saved["states"]:  # the next epoch's order may follow from the state
            self.loop._combined_loader._load_state_dicts(copy.deepcopy(saved["states"]))
            iter(self.loop._data_fetcher)
        self.restore_generators("step")

    def separate_generators(self, ranks: int) -> None:
        def flat(captured: dict[str, Any]) -> dict[Any, Any]:
            return {**captured["global"], **dict(enumerate(captured["loaders"]))}

        present = flat(self.capture())
        for moment in ("iterator", "first batch", "read ahead", "step"):
            if captured := self.noted.get(moment):
                own = other_ranks.own_generators(self.job, ranks, flat(captured), present)
                of_loaders = [own.pop(number) for number in range(len(captured["loaders"]))]
                self.noted[moment] = {"global": own, "loaders": of_loaders}

    def move_to_same_share(self, old: dict[str, Any], epoch_is_over: bool) -> None:
        """On another number of ranks, an epoch has another number of batches."""
        trainer, progress = self.loop.trainer, self.loop.epoch_loop.batch_progress.current
        trained, new = progress.ready, self.sizes()
        if epoch_is_over:  # Lightning tells by the batch's number that the epoch's validation is due
            progress.increment_by(0 if new["batches"] == math.inf else new["batches"] - trained)
            return
        place, exact = loaders.same_place(trained, trainer.accumulate_grad_batches, old, new)
        progress.increment_by(place - trained)
        if "batches" in self.noted:
            self.noted["batches"] = self.noted["batches"] * place // trained
        if not exact:
            self.job.say(loaders.about_the_same_place(trained, place, old, new))

    def go_to_batch(self, count: int) -> None:
        indexed = [loader for loader in self.loaders if has_indices(loader)]
        # The generators of persistent workers have run on through all earlier epochs.
        persistent = [one for one in indexed if one.persistent_workers and self.loop.trainer.current_epoch]
        replayed = [
            one for one in indexed if one.num_workers and one not in persistent and "step" in self.noted
        ]
        if not all(has_indices(loader) or has_state(loader) for loader in self.loaders):
            self.job.say(
                f"Reading {count:,} batches again, to find the place in the data. A loader with "
                "state_dict(), such as torchdata's StatefulDataLoader, would go on at once."
            )
        skipped = [loader for loader in indexed if loader not in replayed]
        seconds = min(loaders.REPLAY_SECONDS, stream_replay.half_the_time_left(self.job))
        if not all(self.job.gather(self.read(count, skipped, seconds if replayed else math.inf))):
            if not (replayed and self.read(count, indexed, math.inf)):
                raise stream_replay.interrupted(count)
            persistent = indexed
        if persistent:
            self.job.say(loaders.OTHER_AUGMENTATION)

    def read(self, count: int, skipped: list[Any], seconds: float) -> bool:
        """Open the loaders and pass `count` batches, unless `seconds` are over or a signal comes."""
        fetcher, combined = self.loop._data_fetcher, self.loop._combined_loader
        deadline = stream_replay.Deadline(seconds)
        self.job.mark("loading data", slow=True)
        self.open(skipped, max(count - 1, 0))
        opened = list(iterators := combined._iterator.iterators)
        for index, loader in enumerate(self.loaders):
            if has_state(loader):
                iterators[index] = itertools.repeat(None)
            elif loader in skipped:  # it reads one batch, since a sampler draws its order only then
                iterators[index] = itertools.chain(itertools.repeat(None, count - 1), opened[index])
        for number in range(count):
            if number == int(self.reads_ahead):
                self.restore_generators("first batch")
            next(combined, None)
            self.job.mark("loading data", slow=True)
            if deadline.missed():
                return False
        for index, loader in enumerate(self.loaders):
            if has_state(loader):
                iterators[index] = opened[index]
        fetcher.fetched = count
        if self.reads_ahead:
            self.restore_generators("read ahead")
            if ahead := next(combined, None):
                fetcher.batches.append(ahead)
        return True

    def open(self, skipped: list[Any], skip: int) -> None:
        fetcher, combined = self.loop._data_fetcher, self.loop._combined_loader
        combined.reset()
        with contextlib.ExitStack() as stack:
            for loader in skipped:
                count = skip % len(loader) if combined._mode == "max_size_cycle" else skip
                stack.enter_context(loaders.skipping(loader, count, self.loop.trainer.current_epoch > 0))
            combined._load_state_dicts(copy.deepcopy(self.noted.get("states", [])))
            self.restore_generators("iterator")
            fetcher.iterator = iter(combined)
            fetcher.reset()
