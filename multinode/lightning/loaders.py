"""Where a Trainer stands in its training data. This file uses Lightning's private names for its fetcher."""

import math
from typing import Any

from multinode.checkpoint import generators, rng_state
from multinode.cluster.job import Job, parts_of
from multinode.data.loaders import Place
from multinode.data.reader import generators_of, has_state
from multinode.lightning import position

FORMAT_2 = {"iterator": "opens", "first batch": "first batch", "read ahead": "read ahead", "step": "now"}


class DataPosition:
    def __init__(self, job: Job, trainer: Any, check_order: bool) -> None:
        self.job, self.loop = job, trainer.fit_loop
        self.place = Place(job, check_order, parts_of(job).steps.seconds_left, self.reads_ahead)
        # The generators at the last train_dataloader() call, which may use them.
        self.setup: dict[str, Any] = {}
        self.saved_ranks = job.world_size  # the world size of the checkpoint that this job resumes

    def reads_ahead(self) -> bool:
        """Lightning reads one batch ahead if the data has no length, to know which is the last."""
        return self.loop._data_fetcher.length is None and hasattr(self.loop._data_fetcher, "batches")

    def repeat_setup(self, saved: dict[str, Any]) -> None:
        self.setup = saved.get("setup", {})
        self.saved_ranks = saved["sizes"]["ranks"] if "sizes" in saved else self.job.world_size

    def note_setup(self) -> None:
        if self.loop._combined_loader is None and self.setup:  # the job resumes
            rng_state.restore(self.job, self.saved_ranks, self.setup["generators"])
            self.setup["generators"], self.saved_ranks = (
                generators.capture(self.job.device),
                self.job.world_size,
            )
        elif self.loop._combined_loader is None or self.loop._should_reload_train_dl:
            self.setup = {
                "generators": generators.capture(self.job.device),
                "epoch": self.loop.trainer.current_epoch,
            }

    def follow(self) -> None:
        """Have Lightning's CombinedLoader iterate over our readers. Other code still sees the loaders."""
        combined = self.loop._combined_loader
        readers, kind = self.place.follow(combined.flattened), getattr(combined, "own_class", type(combined))

        def iterate(combined: Any) -> Any:
            loaders, combined._flattened = combined._flattened, readers
            try:
                return kind.__iter__(combined)
            finally:
                combined._flattened = loaders

        combined.__class__ = type(kind.__name__, (kind,), {"__iter__": iterate, "own_class": kind})

    def state_dict(self) -> dict[str, Any]:
        state = self.place.state_dict(self.loop.trainer.num_training_batches)
        # Loaders that ran out and restarted.
        ended = list(getattr(self.loop._combined_loader._iterator, "_consumed", []))
        fetched = {} if self.reads_ahead() else {"batches": self.loop._data_fetcher.fetched}
        return state | fetched | {"setup": self.setup, "ended": ended}

    def resume(self, saved: dict[str, Any], epoch_is_over: bool) -> None:
        """Go on after the trained batches of this epoch, with the generators of that moment."""
        trainer, fetcher = self.loop.trainer, self.loop._data_fetcher
        progress = self.loop.epoch_loop.batch_progress.current
        new = self.place.sizes(trainer.num_training_batches)
        if "setup" in saved:
            self.loop._last_train_dl_reload_epoch = saved["setup"].get("epoch", 0)
        counted = "loaders" in saved  # whether each loader's saved batch count is still valid
        if not counted:
            saved = {"sizes": new} | saved | {"loaders": self.from_format_2(saved)}
        self.place.adapt(saved)
        # A training_step() that takes the iterator may read several batches in a step.
        trained, count = progress.ready, saved.get("batches", progress.ready)
        if saved["sizes"]["ranks"] != new["ranks"]:  # an epoch then has another number of batches
            counted = False
            if not epoch_is_over:
                place = self.place.same_share(trained, saved["sizes"], new, trainer.accumulate_grad_batches)
                progress.increment_by(place - trained)
                count = count * place // trained
            elif new["batches"] != math.inf:  # Lightning tells by the batch's number that a validation is due
                progress.increment_by(new["batches"] - trained)
        if not epoch_is_over:
            position.leave_a_batch(trainer)
            counted, count = counted and count < new["batches"], min(count, new["batches"] - 1)
        go_to = None if counted else 0 if epoch_is_over else count
        with self.place.resuming(saved, new["batches"], go_to, epoch_is_over):
            iter(fetcher)
        iterator = self.loop._combined_loader._iterator
        fetcher.fetched, iterator._idx = fetcher.fetched + count, iterator._idx + count
        if saved.get("ended"):
            iterator._consumed = saved["ended"]

    def from_format_2(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        """Convert format 2, which stores each moment's generators once for all loaders.

        This also reads Lightning's own checkpoints, which have only the loaders' states.
        """
        states, first, found = iter(saved["states"]), 0, list[dict[str, Any]]()
        for loader in self.loop._combined_loader.flattened:
            own: dict[str, Any] = {"running": self.loop.trainer.current_epoch > 0}
            if has_state(loader) and (state := next(states, None)) is not None:
                own["state"] = state
            last = first + len(generators_of(loader))
            for name in saved.keys() & FORMAT_2.keys():
                shared = {} if found else saved[name]["global"]  # only the first loader restores these
                numbered = dict(enumerate(saved[name]["loaders"][first:last]))
                own[FORMAT_2[name]] = {"generators": shared | numbered}
            first = last
            found.append(own)
        return found
