"""The data module and two callbacks that give lightning_train.py the same run folder as vanilla.py."""

from collections.abc import Iterator, Mapping
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

from multinode.data.batches import Batch, Sized
from multinode.lightning import Autosave, placement, position
from multinode.recipe.run import Run
from multinode.recipe.run_log import start_logging


def trainer_options(run: Run) -> dict[str, Any]:
    """The Trainer's arguments on which the loss curve and the checkpoints depend."""
    return placement(run.job) | {
        "accelerator": run.job.device.type,
        "max_epochs": 1,  # our loader yields the whole run as one epoch
        "accumulate_grad_batches": run.plan.accumulation,
        "val_check_interval": (run.flags.eval_every or run.plan.length) * run.plan.accumulation,
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": -1
        if run.origin.validate_first
        else 0,  # a pretrained model's score before training
        "use_distributed_sampler": False,  # each rank's loader has its own share already
        "inference_mode": False,  # weights that were all-gathered in inference mode cannot be trained
    }


class TaskData(L.LightningDataModule):
    """To Lightning, the whole run is one epoch. A resumed run starts further on in it."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.training, self.validation = run, run.train_batches, run.validation

    def train_dataloader(self) -> Sized[Batch]:
        def batches() -> Iterator[Batch]:
            assert self.trainer
            for self.step in self.training.after(self.trainer.global_step, self.run.origin.last_step):  # noqa: B020
                yield from self.step

        return Sized(
            batches, max(self.run.plan.length, self.run.origin.last_step) * self.run.plan.accumulation
        )

    def val_dataloader(self) -> Sized[Batch]:
        return Sized(self.validation.__iter__, len(self.validation))

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        return batch  # Batches has already moved it


class LogMetrics(L.Callback):
    """Write metrics.jsonl, the screen and W&B, with whatever the module gives to self.log()."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.loss: Any = 0
        self.left_out: set[str] = {"step"}  # Lightning takes a logged "step" for its loggers' x-axis

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.trainer, self.run_log = trainer, start_logging(self.run, module)
        self.metrics = self.run_log.metrics
        self.metrics.add_writer(self)

    def write(self, row: Mapping[str, Any]) -> None:
        """Give the Trainer's loggers each training line. Lightning counts their steps from 0."""
        if "loss" in row:
            for logger in self.trainer.loggers:
                logger.log_metrics({name: row[name] for name in row if name != "step"}, row["step"] - 1)

    def close(self) -> None:
        """Do nothing, since the Trainer closes its own loggers."""

    def on_before_optimizer_step(self, trainer: L.Trainer, module: Any, optimizer: Any) -> None:
        self.lr = optimizer.param_groups[0]["lr"]  # by the end of the batch, the scheduler has moved on

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Batch, index: int) -> None:
        self.loss += outputs["loss"]  # Lightning has already divided it by the number of batches
        if not batch.last:
            return

        def logged() -> dict[str, Any]:
            return {name: v for name, v in trainer.callback_metrics.items() if name not in self.left_out}

        loss, self.loss = self.loss, 0
        self.run_log.after_step(
            trainer.global_step, trainer.datamodule.step, loss, trainer.strategy.grad_norm, self.lr, logged
        )
        # This makes Lightning validate once more.
        trainer.should_stop |= trainer.global_step == self.run.origin.last_step

    def on_validation_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.state.fn == "fit":
            self.before, self.pause = dict(trainer.callback_metrics), self.metrics.paused()
            self.pause.__enter__()

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.state.fn != "fit":
            return
        row = {name: v for name, v in trainer.callback_metrics.items() if v is not self.before.get(name)}
        row.pop("step", None)
        self.left_out |= row.keys()
        # Skip a validation that the previous job has logged already.
        if trainer.global_step > self.run.origin.done or self.run.origin.validate_first:
            self.metrics.write(trainer.global_step, row)  # type: ignore[arg-type]
        self.pause.__exit__(None, None, None)


class SaveRun(Autosave, Checkpoint):  # as a Checkpoint, it keeps Lightning from adding a ModelCheckpoint
    """Autosave for a run that vanilla.py, or a job with another accumulation, may have saved."""

    saves_rank_state = False  # the samples and the generators of a step follow from its number

    def __init__(self, run: Run) -> None:
        super().__init__(run.checkpoints, run.save_every, run.origin.init_from)
        self.run = run
        self.unvalidated = self.validated = False  # whether the last step's validation is due, or just done
        self.rates: list[list[float]] = []  # each optimizer's rates after the resumed step's validation

    def latest(self) -> Any:
        return (
            super().latest() if self.run.origin.done else None
        )  # a new run's folder is not made before it is used

    def on_load_checkpoint(self, trainer: L.Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if "loops" in checkpoint:
            step = checkpoint["global_step"]
            checkpoint["loops"]["fit_loop"] = position.fit_loop_after(step, self.run.plan.accumulation)
        super().on_load_checkpoint(trainer, module, checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return {"unvalidated": self.unvalidated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore nothing, or the last job's logged values would be written to metrics.jsonl again."""

    def must_validate_first(self, checkpoint: dict[str, Any], later: dict[str, Any]) -> bool:
        """As in vanilla.py, a validation is not repeated. Its effects are in `later`."""
        checkpoint.update(later)
        self.rates = later.get("rates", [])
        was_due = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("unvalidated")
        return self.run.origin.validate_first or bool(was_due and not later)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        super().on_train_start(trainer, module)
        self.steps.move_to(last=self.run.origin.last_step)

    def finish_step(self, trainer: L.Trainer, validate: bool) -> None:
        # ReduceLROnPlateau changes the rates after a validation, and so after that step was saved.
        if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
            for optimizer, rates in zip(trainer.optimizers, self.rates, strict=False):
                for group, rate in zip(optimizer.param_groups, rates, strict=False):
                    group["lr"] = rate
        self.unvalidated, interval = validate, trainer.val_check_batch
        trainer.val_check_batch = 1  # Lightning validates only at a step that lies on its interval
        super().finish_step(trainer, validate)
        trainer.val_check_batch = interval

    def on_train_batch_start(self, trainer: L.Trainer, *arguments: Any) -> None:
        if self.validated:
            self.note_validation(trainer)
        self.validated = self.unvalidated = False
        super().on_train_batch_start(trainer, *arguments)

    def after_batch(self, trainer: L.Trainer) -> None:
        if trainer.global_step > self.done:
            self.unvalidated = position.validation_follows(trainer)
            if self.run.ema:
                self.run.ema.update()
        super().after_batch(trainer)

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        super().on_validation_end(trainer, module)
        self.validated, self.unvalidated = self.unvalidated, False
        if trainer.state.fn == "fit" and self.run.validation.is_best:
            self.save(trainer)

    def save(self, trainer: L.Trainer) -> None:
        self.run.validation.close()  # a signal may have come while the average stood in for the weights
        super().save(trainer)
