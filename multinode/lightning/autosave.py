"""The callback that gives a Trainer crash-safe checkpoints, the watchdog and the requeue."""

import contextlib
import functools
import re
import sys
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging

from multinode.checkpoint import Checkpoints, extras, replicas
from multinode.checkpoint.state import sharded_entries, trained_chunks
from multinode.cluster import signals
from multinode.errors import InputError
from multinode.files import replacing, writing
from multinode.lightning import position, resuming
from multinode.lightning.strategy import Portable

STOCK = "lightning.ckpt"  # what a strategy of Lightning's own writes inside step_<n>
VALIDATED = "validated.pt"


class Autosave(L.Callback):
    """Save every so many steps and at the end. After a signal: save, requeue if it was USR1, and exit.

    A step is saved before it is validated, so that a validation that fails loses no training. What callbacks
    and schedulers then learn from that validation is added to the checkpoint afterwards, as a small file.
    """

    def __init__(
        self, checkpoints: Checkpoints, every: int = 500, init_from: Path | str | None = None
    ) -> None:
        if every < 0:
            raise InputError(f"every={every}: expected 0 or more")
        self.checkpoints, self.job = checkpoints, checkpoints.job
        self.every, self.init_from = every, init_from
        self.done = 0  # steps
        self.rates: list[list[float]] = []  # of each optimizer's groups, after a resumed step's validation
        self.between_steps, self.unvalidated, self.validated, self.resumed = True, False, False, False
        self.in_resumed_epoch = False  # of a checkpoint of ours, which has the monitored values
        self.epoch_end_first = False  # whether this job begins with the end of the epoch that was saved
        self.monitored: dict[str, float] = {}  # Lightning's callback_metrics at the last save

    def latest(self) -> Path | None:
        """For ckpt_path."""
        path = self.checkpoints.latest()
        return path / STOCK if path and (path / STOCK).exists() else path

    def setup(self, trainer: L.Trainer, module: L.LightningModule, stage: str) -> None:
        job, strategy = self.job, trainer.strategy
        job.mark("setting up", slow=True)
        job.expect_progress()
        # As the last callback, this one saves what the others have done in the same hook.
        trainer.callbacks = [*(other for other in trainer.callbacks if other is not self), self]  # type: ignore[attr-defined]
        position.after_each_batch(trainer, self)
        sampler = getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1}
        counted = job.world_size if hasattr(strategy, "device_mesh") else sampler["num_replicas"]
        if (trainer.world_size, counted) != (job.world_size,) * 2:
            raise InputError(
                f"Lightning counts {counted} ranks, and the job has {job.world_size}. Give the Trainer "
                "**placement(job). Unequal nodes and --gpus-per-task also need a strategy from "
                "multinode.strategies.for_lightning()."
            )
        if not isinstance(strategy, Portable) and stage == "fit":
            latest = self.latest()
            if self.init_from or (latest and (latest / ".metadata").exists() and latest.name != STOCK):
                raise InputError(
                    f"{self.init_from or latest} needs a strategy from multinode.strategies.for_lightning()"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"unvalidated": self.unvalidated, "monitored": self.monitored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitored = state.get("monitored", {})

    def on_save_checkpoint(self, *_: Any) -> None:
        self.job.allow_slow_work()  # ModelCheckpoint's saves too may take longer than the timeout

    def on_load_checkpoint(self, trainer: L.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self.resumed, path = True, Path(trainer.ckpt_path or "")
        folder = path.parent if path.name == STOCK else path
        if not re.fullmatch(r"step_\d+", folder.name):  # it is one of ModelCheckpoint's
            return
        if self.job.saved and folder == self.job.saved.path:
            self.checkpoints.note_restored(checkpoint["global_step"])
        self.job.say(f"Resuming from step {checkpoint['global_step']}.")
        self.job.stop.move_to(checkpoint["global_step"], checkpoint["global_step"])
        self.in_resumed_epoch = True
        loop, later = checkpoint["loops"]["fit_loop"], {}
        if (folder / VALIDATED).exists():
            later = extras.read(folder / VALIDATED)
        if position.epoch_end_follows(loop):
            if later and resuming.is_over(trainer, checkpoint | later):
                position.complete_epoch(loop)
            else:  # the epoch's end runs again, since its hooks may change what only a checkpoint holds
                later, self.epoch_end_first = {}, True
                position.complete_batch(loop)
        checkpoint.update(later)
        self.rates = later.get("rates", [])
        resuming.keep_best_checkpoints(trainer, checkpoint)
        if resuming.stopped_early(trainer, checkpoint):
            self.job.say("EarlyStopping has ended this run. To train on, take it out of the callbacks.")
            trainer.should_stop = True
        elif self.must_validate_first(checkpoint, bool(later)):
            position.validate_first(loop)
            self.unvalidated = True

    def must_validate_first(self, checkpoint: dict[str, Any], validated: bool) -> bool:
        return not validated and checkpoint.get("callbacks", {}).get(self.state_key, {}).get("unvalidated")

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if isinstance(trainer.strategy, Portable) and not trainer.ckpt_path:  # resuming compares them too
            state = trainer.strategy.state()
            if self.init_from and not self.latest():
                self.checkpoints.load_weights(state["model"], self.init_from)
            else:
                replicas.compare(self.job, trained_chunks(sharded_entries(state)))

    def on_sanity_check_start(self, *_: Any) -> None:
        signals.install()  # Lightning's handler for TERM runs a collective, which deadlocks inside another

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        signals.install()
        job = self.job
        self.done = trainer.global_step
        job.stop.move_to(self.done)
        self.first, self.between_steps = True, True
        if self.checkpoints.last_saved is None and (self.checkpoints.find() or 0) > self.done:
            raise InputError(
                f"{self.checkpoints.folder.path} has step {self.checkpoints.found} already. Pass "
                "ckpt_path=autosave.latest() to fit(), or choose another run folder."
            )
        job.stop.move_to(last=trainer.max_steps if trainer.max_steps > 0 else float("inf"))
        if self.resumed:
            self.resume(trainer)
        elif isinstance(trainer.strategy, Portable):
            self.checkpoints.reserve(trainer.strategy.state)
        job.mark("loading data", self.done + 1, slow=True)

    def resume(self, trainer: Any) -> None:
        """Put back what Lightning's own checkpoint leaves out."""
        position.skip_trained_batches(trainer)
        position.set_plateau_rates(trainer, self.rates)
        resuming.set_accumulation(trainer)
        if self.in_resumed_epoch:
            position.set_monitored_values(trainer, self.monitored)
        if self.epoch_end_first:
            resuming.allow_lost_outputs(trainer, self.job.say)
            if not self.unvalidated:
                position.end_epoch_first(trainer)
        self.resumed = self.epoch_end_first = False  # fit() may be called again

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        if self.between_steps:
            self.note_validation(trainer)
            self.job.begin_step(self.done + 1)
        self.job.mark("forward", slow=self.first)
        self.between_steps = self.first = self.unvalidated = False

    def on_before_backward(self, *_: Any) -> None:
        self.job.mark("backward")

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.job.mark("optimizer")

    def after_batch(self, trainer: L.Trainer) -> None:
        if trainer.global_step == self.done:  # gradients are still being accumulated
            return
        job, before = self.job, self.done
        self.done = trainer.global_step
        job.stop.move_to(self.done)
        self.between_steps, self.unvalidated = True, position.validation_follows(trainer)
        if trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs:
            job.stop.move_to(last=self.done)
        if (
            job.stopping
            or self.checkpoints.due
            or (self.every and self.done // self.every > before // self.every)
        ):
            self.save(trainer)
        if job.interrupted and job.out_of_time():
            self.leave(trainer)
        job.mark("loading data", slow=trainer.is_last_batch)  # the end of an epoch has hooks of its own

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.in_resumed_epoch:
            position.forget_restart(trainer)
        self.in_resumed_epoch = False
        self.validated |= trainer.is_last_batch  # callbacks learn from an epoch's end as from a validation

    def on_validation_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.job.mark("validating", slow=True)
        # Ranks can agree on a signal between batches only if they have equally many. And while
        # WeightAveraging has swapped its average in, that must not be saved as the model.
        equal = len({str(counts) for counts in self.job.gather(trainer.num_val_batches)}) == 1
        averaged = any(isinstance(other, WeightAveraging) for other in trainer.callbacks)  # type: ignore[attr-defined]
        sized = "inf" not in str(trainer.num_val_batches)
        self.may_leave = trainer.state.fn == "fit" and self.between_steps and equal and sized and not averaged

    def on_validation_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.job.mark("validating")
        if self.may_leave and self.job.out_of_time():
            if not trainer.sanity_checking:
                self.save(trainer)
            self.leave(trainer)

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.validated, self.unvalidated = self.unvalidated, False
        self.job.allow_slow_work()

    def on_test_batch_start(self, *_: Any, **__: Any) -> None:
        self.job.mark("testing")

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self.job.mark("predicting")

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.note_validation(trainer)
        self.job.stop.move_to(last=self.done)  # also if a callback has stopped it early
        self.save(trainer)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.job.mark("finishing", slow=True)

    def save(self, trainer: L.Trainer) -> None:
        strategy = trainer.strategy
        if self.done in (0, self.checkpoints.last_saved):
            return
        self.monitored = position.monitored_values(trainer)
        if isinstance(strategy, Portable):
            strategy.saving = self.checkpoints, self.done
            trainer.save_checkpoint(self.checkpoints.folder.at(self.done), weights_only=False)
            strategy.saving = None
        else:
            with self.checkpoints.writing(self.done) as folder:
                trainer.save_checkpoint(folder / STOCK, weights_only=False)

    def note_validation(self, trainer: L.Trainer) -> None:
        """Add to this step's checkpoint what its validation has changed, such as EarlyStopping's patience."""
        validated, self.validated = self.validated, False
        if not validated or self.checkpoints.last_saved != self.done:
            return
        self.monitored = position.numbers_among(trainer.callback_metrics)
        callbacks = {other.state_key: other.state_dict() for other in trainer.callbacks}  # type: ignore[attr-defined]
        changed = {
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "rates": [[group["lr"] for group in optimizer.param_groups] for optimizer in trainer.optimizers],
        }
        file = self.checkpoints.folder.at(self.done) / VALIDATED

        def write(data: bytes) -> None:
            with writing(file), replacing(file) as partial:
                partial.write_bytes(data)

        # Without the file, a resumed run validates again. So state that cannot be saved safely is no error.
        if self.job.rank == 0:
            with contextlib.suppress(InputError):
                self.checkpoints.open().then(functools.partial(write, extras.serialize(changed)))

    def leave(self, trainer: L.Trainer) -> None:
        # This exits, since should_stop would validate first, obey min_epochs and let a later test() run.
        for logger in trainer.loggers:
            logger.finalize("success")
        self.job.finish()
        sys.exit(0)
