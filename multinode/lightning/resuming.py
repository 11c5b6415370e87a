"""What is left to do for a Trainer that resumes, and what each rank needs beyond Lightning's checkpoint."""

import functools
from collections import defaultdict
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import LearningRateMonitor, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from multinode.checkpoint import extras
from multinode.cluster.job import Job
from multinode.errors import InputError
from multinode.lightning import attributes, position
from multinode.lightning.loaders import DataPosition

ENTRY = "lightning"  # in each rank's file of a checkpoint


class RankState:
    """This rank's generators, its place in the data, and what the epoch has collected so far."""

    def __init__(self, job: Job, trainer: L.Trainer, check_order: bool) -> None:
        self.job, self.trainer = job, trainer
        self.data = DataPosition(job, trainer, check_order)
        self.attributes = attributes.Attributes(trainer)
        # The keys of logged sums that were saved under another world size.
        self.of_other_ranks: list[str] = []
        self.warned: set[str] = set()

    def watch(self, callback: L.Callback) -> None:
        add_hook = functools.partial(position.add_hook, self.trainer, callback)
        add_hook("before the data is set up", lambda _: self.data.note_setup())
        add_hook("before the first iterator", lambda _: self.data.follow())
        add_hook("before on_train_epoch_start", lambda _: self.attributes.before_start_hooks())
        add_hook("after on_train_epoch_start", lambda _: self.attributes.start_epoch())
        add_hook("before a batch", lambda _: self.before_batch())

    def before_batch(self) -> None:
        # self.log() refuses options that differ from the saved ones, and sync_dist often depends on the world
        # size.
        position.drop_logged_sums(self.trainer, self.of_other_ranks)
        self.of_other_ranks = []

    def capture(self) -> dict[str, Any]:
        return {
            "ranks": self.job.world_size,
            "data": self.data.state_dict(),
            "attributes": self.attributes.state_dict(),
            "logged": position.logged_sums(self.trainer),
        }

    def check(self) -> None:
        """After the first step, refuse what a resume would get wrong."""
        state, module = self.capture(), self.trainer.lightning_module
        extras.serialize({"the loader's state": state["data"], "what self.log() was given": state["logged"]})
        collected = state["attributes"]["collected"]
        if collected and not is_overridden("on_save_checkpoint", module):
            raise InputError(
                f"{collected[0]}, which a checkpoint cannot hold, so a resumed job would miss it. Collect "
                "tensors, arrays, numbers or objects of your own classes, or lists and dictionaries of "
                "those. Or save it yourself, in the module's on_save_checkpoint()."
            )

    def warn_of_lost(self, state: dict[str, Any]) -> None:
        for problem in state["attributes"]["lost"]:
            if problem not in self.warned:
                self.warned.add(problem)
                self.job.say(f"Warning: {problem}, so a resumed job has it only if a hook sets it again.")

    def restore(self, saved: dict[str, Any], epoch_is_over: bool) -> None:
        if "attributes" in saved:
            self.attributes.load_state_dict(saved["attributes"])
            position.set_logged_sums(self.trainer, saved["logged"])
            self.of_other_ranks = list(saved["logged"]) if saved["ranks"] != self.job.world_size else []
            if self.of_other_ranks and not epoch_is_over:
                self.job.say("The number of ranks has changed, so this epoch's logged means begin anew.")
            self.warn_of_lost(saved)
        elif epoch_is_over:
            self.leave_out_epoch_end()
        self.data.resume(saved["data"], epoch_is_over)

    def leave_out_epoch_end(self) -> None:
        """Skip on_train_epoch_end() once if its inputs were not saved. An empty list would make it fail."""
        for _, owner in attributes.owners(self.trainer):
            base = L.Callback if isinstance(owner, L.Callback) else L.LightningModule
            hooked = isinstance(owner, base) and is_overridden("on_train_epoch_end", owner, base)
            values = attributes.attributes_of(owner).items() if hooked else ()
            if empty := [name for name, v in values if type(v) in (list, dict, defaultdict) and not v]:
                self.job.say(
                    f"Warning: {type(owner).__name__}.on_train_epoch_end() is left out for this epoch, since "
                    f"the checkpoint does not have what was collected in self.{empty[0]}."
                )
                owner.on_train_epoch_end = lambda *_, owner=owner: delattr(owner, "on_train_epoch_end")


def has_start_hooks(trainer: Any) -> bool:
    """Whether a hook that runs again in a resumed job could change what its checkpoint holds."""
    module = trainer.lightning_module
    callbacks = [one for one in trainer.callbacks if not isinstance(one, ProgressBar | LearningRateMonitor)]
    in_module = is_overridden("on_train_start", module) or is_overridden("on_train_epoch_start", module)
    at_epoch_start = any(is_overridden("on_train_epoch_start", one, L.Callback) for one in callbacks)
    # In on_train_start(), Lightning's callbacks and ours change nothing that a checkpoint holds.
    packages = {getattr(one.on_train_start, "__module__", "").partition(".")[0] for one in callbacks}
    return in_module or at_epoch_start or not packages <= {"lightning", "multinode"}


def stopped_early(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Whether EarlyStopping ended the run. Lightning itself would train one more epoch at each start."""
    saved = checkpoint.get("callbacks", {})
    states = [saved.get(callback.state_key, {}) for callback in trainer.early_stopping_callbacks]
    return any(state.get("stopping_reason") or state.get("stopped_epoch") for state in states)


def is_over(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Whether nothing is left to train after the checkpoint's step."""
    epochs = checkpoint["epoch"] + position.at_last_batch(checkpoint["loops"]["fit_loop"])
    steps = checkpoint["global_step"]
    enough = epochs >= (trainer.min_epochs or 0) and steps >= (trainer.min_steps or 0)
    limit = 0 <= trainer.max_epochs <= epochs or 0 <= trainer.max_steps <= steps
    return limit or (enough and stopped_early(trainer, checkpoint))
