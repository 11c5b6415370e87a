"""The callback that gives a Trainer crash-safe checkpoints, the watchdog and the requeue."""

import contextlib
import copy
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging

from multinode.checkpoint import Checkpoints, PerRank, extras
from multinode.checkpoint.state import sharded_entries, trained_chunks
from multinode.cluster import signals
from multinode.cluster.job import parts_of
from multinode.errors import InputError
from multinode.lightning import position, resuming, stock
from multinode.lightning.model_checkpoints import ModelCheckpoints
from multinode.lightning.strategy import JobStrategy

VALIDATED = "validated.pt"


class Resume(NamedTuple):
    """Where a job goes on, once Lightning has loaded the checkpoint."""

    step: int
    fit_loop: dict[str, Any]
    rank_state: dict[str, Any]
    validate: bool  # whether to do what follows the saved step, such as a validation that is due


class Autosave(L.Callback):
    """Save every so many steps and at the end. After a signal: save, requeue if it was USR1, and exit.

    A step is saved before it is validated, so that a validation that fails loses no training. A resumed job
    goes on at exactly that place, with the validation and the epoch's end that were due.
    """

    saves_rank_state = True  # a subclass can turn this off if its data and generators follow from the step

    def __init__(
        self,
        checkpoints: Checkpoints,
        every: int = 500,
        init_from: Path | str | None = None,
        *,
        check_order: bool = True,
    ) -> None:
        """With check_order=False, a resumed job only warns if a sampler gives another order."""
        if every < 0:
            raise InputError(f"every={every}: expected 0 or more")
        self.checkpoints, self.job = checkpoints, checkpoints.job
        self.steps, self.phases = parts_of(self.job).steps, parts_of(self.job).phases
        self.every, self.init_from, self.check_order = every, init_from, check_order
        self.stock = stock.StockCheckpoints(checkpoints)
        self.done = 0  # steps
        self.between_steps = True
        self.loaded: Path | None = None  # the checkpoint of ours that Lightning has loaded
        self.resume: Resume | None = None
        self.rank_state: resuming.RankState | None = None
        self.before_validation: dict[str, Any] | None = None  # the rank's state, while a validation runs
        self.must_check = False  # whether to check, after the first step, that the rank's state can be saved
        self.model_checkpoints = ModelCheckpoints(self.job, checkpoints.folder.run)
        self.monitored: dict[str, float] = {}  # Lightning's callback_metrics at the last save

    def latest(self) -> Path | None:
        """The newest checkpoint, to pass to fit() as ckpt_path."""
        path = self.checkpoints.latest()
        return path / stock.NAME if path and (path / stock.NAME).exists() else path

    def setup(self, trainer: L.Trainer, module: L.LightningModule, stage: str) -> None:
        job, strategy = self.job, trainer.strategy
        job.mark("setting up", slow=True)
        self.steps.begin_loop()
        # As the last callback, this one saves what the others have done in the same hook.
        trainer.callbacks = [*(other for other in trainer.callbacks if other is not self), self]  # type: ignore[attr-defined]
        if stage == "fit":
            self.loaded = None
            self.add_hooks(trainer)
        sampler = getattr(strategy, "distributed_sampler_kwargs", None) or {"num_replicas": 1}
        counted = job.world_size if hasattr(strategy, "device_mesh") else sampler["num_replicas"]
        if (trainer.world_size, counted) != (job.world_size,) * 2:
            raise InputError(
                f"Lightning counts {counted} ranks, and the job has {job.world_size}. Give the Trainer "
                "**placement(job). Unequal nodes and --gpus-per-task also need a strategy from "
                "multinode.strategies.for_lightning()."
            )
        if not isinstance(strategy, JobStrategy) and stage == "fit":
            latest = self.latest()
            if self.init_from or (latest and (latest / ".metadata").exists() and latest.name != stock.NAME):
                raise InputError(
                    f"{self.init_from or latest} needs a strategy from multinode.strategies.for_lightning()"
                )

    def add_hooks(self, trainer: L.Trainer) -> None:
        position.add_hook(trainer, self, "after on_train_start", self.after_train_start)
        position.add_hook(trainer, self, "before an epoch's batches", self.resume_epoch)
        # on_train_batch_end() would precede the module's, which may update an EMA.
        position.add_hook(trainer, self, "after a batch", self.after_batch)
        self.model_checkpoints.watch(trainer)
        self.stock.watch(trainer)
        if self.saves_rank_state:
            self.rank_state = resuming.RankState(self.job, trainer, self.check_order)
            self.rank_state.watch(self)

    def state_dict(self) -> dict[str, Any]:
        return {"monitored": self.monitored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.monitored = state.get("monitored", {})

    def on_save_checkpoint(self, trainer: L.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.phases.allow_slow_work()  # ModelCheckpoint's saves too may take longer than the timeout
        self.stock.leave_out_hyperparameters(checkpoint)

    def on_load_checkpoint(self, trainer: L.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        path, loop = Path(trainer.ckpt_path or ""), checkpoint["loops"]["fit_loop"]
        folder, step = path.parent if path.name == stock.NAME else path, checkpoint["global_step"]
        if not re.fullmatch(r"step_\d+", folder.name):  # ModelCheckpoint wrote this checkpoint
            checkpoint.get("callbacks", {}).pop(self.state_key, None)
            if position.in_epoch(loop) and not position.at_last_batch(loop):
                self.plan_resume(step, loop, None, validate=False)
            return
        if path != self.loaded:  # the same checkpoint may be loaded twice
            self.loaded = path
            if folder == self.checkpoints.folder.at(self.checkpoints.newest_step):
                self.checkpoints.note_restored(step)
            self.job.say(f"Resuming from step {step}.")
            self.steps.move_to(step, last=step)  # for a run that has nothing left to train
        later = extras.read(folder / VALIDATED) if (folder / VALIDATED).exists() else {}
        if later and resuming.is_over(trainer, checkpoint | later):
            checkpoint.update(later)
            position.complete_epoch(loop)
        else:
            own = extras.of_rank(folder, self.job.rank)[0].get(resuming.ENTRY) if self.rank_state else None
            self.plan_resume(step, loop, own, self.must_validate_first(checkpoint, later))
            if own and position.in_epoch(loop) and step == trainer.max_steps:
                position.hold_back_a_step(loop)
        self.model_checkpoints.resume(trainer, checkpoint)
        if resuming.stopped_early(trainer, checkpoint):
            self.job.say("EarlyStopping has ended this run. To train on, take it out of the callbacks.")
            trainer.should_stop = True

    def must_validate_first(self, checkpoint: dict[str, Any], later: dict[str, Any]) -> bool:
        """Always repeat the validation, since it draws random numbers and its hooks may change the module."""
        return True

    def plan_resume(
        self, step: int, loop: dict[str, Any], own: dict[str, Any] | None, validate: bool
    ) -> None:
        position.complete_batch(loop)
        of_rank_0 = loop["state_dict"].pop("combined_loader", [])  # Lightning saves only rank 0's loaders
        self.resume = Resume(step, copy.deepcopy(loop), own or {"data": {"states": of_rank_0}}, validate)
        if self.rank_state:
            self.rank_state.data.repeat_setup(self.resume.rank_state["data"])

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.loaded and self.loaded != Path(trainer.ckpt_path or ""):  # a Tuner has loaded its own since
            position.load_again(trainer, self.loaded, whole=False)
        # Only a new run needs this, since loading a checkpoint compares the replicas too.
        if isinstance(trainer.strategy, JobStrategy) and not trainer.ckpt_path:
            state = trainer.strategy.state()
            if self.init_from and not self.latest():
                self.checkpoints.load_weights(state["model"], self.init_from)
            else:
                self.checkpoints.compare(trained_chunks(sharded_entries(state)))

    def on_sanity_check_start(self, *_: Any) -> None:
        signals.install()  # Lightning's handler for TERM runs a collective, which deadlocks inside another
        if self.rank_state:
            self.rank_state.attributes.before_sanity_check()

    def on_sanity_check_end(self, *_: Any) -> None:
        if self.rank_state:
            self.rank_state.attributes.after_sanity_check()

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        signals.install()
        job = self.job
        self.done = self.resume.step if self.resume else trainer.global_step
        self.steps.move_to(self.done)
        self.first, self.between_steps = True, True
        if self.checkpoints.last_saved is None and (self.checkpoints.find() or 0) > self.done:
            raise InputError(
                f"{self.checkpoints.folder.path} has step {self.checkpoints.found} already. Pass "
                "ckpt_path=autosave.latest() to fit(), or choose another run folder."
            )
        self.steps.move_to(last=trainer.max_steps if trainer.max_steps > 0 else float("inf"))
        if self.checkpoints.last_saved is None:
            self.model_checkpoints.start_anew()
        self.must_check = not self.done
        if not self.done and isinstance(trainer.strategy, JobStrategy):
            self.checkpoints.reserve(trainer.strategy.state)
        job.mark("loading data", self.done + 1, slow=True)

    def after_train_start(self, trainer: L.Trainer) -> None:
        if self.rank_state:
            self.rank_state.attributes.start()
        if not self.resume:
            return
        position.go_to_epoch_start(trainer)
        if not position.in_epoch(self.resume.fit_loop):  # a callback has ended the run, and it now goes on
            if self.rank_state and "attributes" in self.resume.rank_state:
                self.rank_state.restore(self.resume.rank_state, epoch_is_over=True)
            self.resume = None

    def resume_epoch(self, trainer: L.Trainer) -> None:
        """Lightning has begun the saved epoch again, with its hooks. Go on from there to the saved step."""
        if not (resume := self.resume):
            return
        # Reload, so that the hooks do not change weights or rates twice.
        if resuming.has_start_hooks(trainer):
            position.load_again(trainer, Path(trainer.ckpt_path or ""), whole=True)
        self.resume = None
        position.go_to_batch(trainer, resume.fit_loop)
        position.set_monitored_values(trainer, self.monitored)
        if self.rank_state:
            self.rank_state.restore(resume.rank_state, position.at_last_batch(resume.fit_loop))
        self.finish_step(trainer, resume.validate)
        self.job.mark("loading data", self.done + 1, slow=True)

    def finish_step(self, trainer: L.Trainer, validate: bool) -> None:
        position.finish_step(trainer, validate)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any) -> None:
        self.before_validation = None  # with no batches to validate, on_validation_end() is not called
        if self.between_steps:
            self.steps.begin(self.done + 1)
        self.job.mark("forward", slow=self.first)
        self.between_steps = self.first = False

    def on_before_backward(self, *_: Any) -> None:
        self.job.mark("backward")

    def on_before_optimizer_step(self, *_: Any) -> None:
        self.job.mark("optimizer")

    def after_batch(self, trainer: L.Trainer) -> None:
        if trainer.global_step == self.done:  # gradients are still being accumulated
            return
        job, before = self.job, self.done
        self.done = trainer.global_step
        self.steps.move_to(self.done)
        self.between_steps = True
        if self.rank_state and self.must_check:
            self.rank_state.check()
            self.must_check = False
        if trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs:
            self.steps.move_to(last=self.done)
        end = self.steps.end_of_step(self.every, before)
        # Without a checkpoint, a restart begins from scratch and collides with ModelCheckpoint's files.
        has_files = self.checkpoints.last_saved is None and self.model_checkpoints.records
        if end.save or has_files:
            self.save(trainer)
        elif self.rank_state and position.validation_follows(trainer):  # a signal may come in validation
            self.before_validation = self.rank_state.capture()
        if end.interrupted and self.steps.vote_again().out_of_time:
            self.leave(trainer)
        job.mark("loading data", slow=trainer.is_last_batch)  # the end of an epoch has hooks of its own

    def on_validation_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.job.mark("validating", slow=True)
        # Ranks can agree on a signal between batches only if they have equally many. And while
        # WeightAveraging has swapped its average in, the average must not be saved as the model.
        equal = len({str(counts) for counts in self.job.gather(trainer.num_val_batches)}) == 1
        averaged = any(isinstance(other, WeightAveraging) for other in trainer.callbacks)  # type: ignore[attr-defined]
        sized = "inf" not in str(trainer.num_val_batches)
        self.may_leave = trainer.state.fn == "fit" and self.between_steps and equal and sized and not averaged

    def on_validation_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.job.mark("validating")
        if self.may_leave and self.steps.vote_again().out_of_time:
            if not trainer.sanity_checking:
                self.save(trainer)
            self.leave(trainer)

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.before_validation = None
        self.phases.allow_slow_work()

    def on_test_batch_start(self, *_: Any, **__: Any) -> None:
        self.job.mark("testing")

    def on_predict_batch_start(self, *_: Any, **__: Any) -> None:
        self.job.mark("predicting")

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.note_validation(trainer)
        self.steps.move_to(last=self.done)  # a callback may have stopped the run early
        self.save(trainer)

    def teardown(self, *_: Any, **__: Any) -> None:
        self.job.mark("finishing")
        self.steps.end_loop()

    def save(self, trainer: L.Trainer) -> None:
        strategy = trainer.strategy
        if self.done in (0, self.checkpoints.last_saved):
            return
        self.monitored = position.monitored_values(trainer)
        own = {resuming.ENTRY: self.before_validation or self.rank_state.capture()} if self.rank_state else {}
        if self.rank_state:
            self.rank_state.warn_of_lost(own[resuming.ENTRY])
        if isinstance(strategy, JobStrategy):
            strategy.save(self.checkpoints, self.done, {key: PerRank(value) for key, value in own.items()})
        else:
            self.stock.save(trainer, self.done, own)

    def note_validation(self, trainer: L.Trainer) -> None:
        """Add to this step's checkpoint what its validation has changed, such as EarlyStopping's verdict."""
        if self.checkpoints.last_saved != self.done:
            return
        callbacks = {other.state_key: other.state_dict() for other in trainer.callbacks}  # type: ignore[attr-defined]
        changed = {
            "callbacks": {key: state for key, state in callbacks.items() if state},
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "rates": [[group["lr"] for group in optimizer.param_groups] for optimizer in trainer.optimizers],
        }
        # Without the file, a resumed run validates again. So state that cannot be saved safely is no error.
        if self.job.rank == 0:
            with contextlib.suppress(InputError):
                self.checkpoints.open().add_file(self.done, VALIDATED, extras.serialize(changed))

    def leave(self, trainer: L.Trainer) -> None:
        # This exits, since should_stop would validate first, obey min_epochs and let a later test() run.
        for logger in trainer.loggers:
            logger.finalize("success")
        self.job.finish()
        sys.exit(0)
