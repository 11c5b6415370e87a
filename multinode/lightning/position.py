"""Where a Trainer stands in its loops and in its data. This file knows the private layout of that state."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import lightning as L
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

STAGES = ("ready", "started", "processed", "completed")


def counters(*values: int, stages: Iterable[str] = STAGES) -> dict[str, Any]:
    counts = dict(zip(stages, values, strict=True))
    return {"total": dict(counts), "current": dict(counts)}


def fit_loop_after(step: int, accumulation: int) -> dict[str, Any]:
    """The state of a run that is one long epoch, at the end of a step's last batch."""
    batches, steps = step * accumulation, counters(step, step, stages=("ready", "completed"))
    zero_grad = counters(step, step, step, stages=("ready", "started", "completed"))
    return {
        "state_dict": {},
        "epoch_progress": counters(1, 1, 0, 0),
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": counters(batches, batches, batches, batches - 1)
        | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": steps,
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": zero_grad}
        },
    }


def plain_checkpoint(step: int, schedulers: int) -> dict[str, Any]:
    """What a Trainer expects, for a checkpoint that no Trainer wrote."""
    loops = {"fit_loop": fit_loop_after(step, 1), "validate_loop": {}, "test_loop": {}, "predict_loop": {}}
    return {
        "pytorch-lightning_version": L.__version__,
        "global_step": step,
        "epoch": 0,
        "loops": loops,
        "callbacks": {},  # without this key, Lightning calls no callback's on_load_checkpoint()
        "lr_schedulers": [{"last_epoch": step}] * schedulers,
    }


def validation_follows(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def complete_batch(fit_loop: dict[str, Any]) -> None:
    for counts in (fit_loop["epoch_loop.batch_progress"][span] for span in ("total", "current")):
        counts["completed"] = counts["processed"]


def complete_epoch(fit_loop: dict[str, Any]) -> None:
    for counts in fit_loop["epoch_progress"].values():
        counts["completed"] = counts["processed"] = counts["started"]


def validate_first(fit_loop: dict[str, Any]) -> None:
    """Describe the state as that of a validation which was cut short, which Lightning then runs again."""
    complete_batch(fit_loop)
    progress = counters(1, 1, 0, 0) | {"is_last_batch": False}
    fit_loop["epoch_loop.val_loop.batch_progress"] = progress


def epoch_end_follows(fit_loop: dict[str, Any]) -> bool:
    """Whether this state was saved after an epoch's last batch, and before the hooks of that epoch's end."""
    epochs = fit_loop["epoch_progress"]["total"]
    return fit_loop["epoch_loop.batch_progress"]["is_last_batch"] and epochs["processed"] < epochs["started"]


def end_epoch_first(trainer: Any) -> None:
    """Go on at the end of the last batch. Lightning would skip that epoch's end, and miscount the epochs."""
    loop = trainer.fit_loop.epoch_loop
    loop.val_loop.restarting = False
    loop.advance = lambda fetcher: vars(loop).pop("advance")  # once, it trains on nothing


def forget_restart(trainer: Any) -> None:
    """At the end of an epoch that it has resumed, Lightning would not step ReduceLROnPlateau."""
    trainer.fit_loop._restarting = False


def monitored_values(trainer: Any) -> dict[str, float]:
    """What callbacks can monitor. Lightning saves none of it, so EarlyStopping would miss it on resuming."""
    values = dict(trainer._logger_connector._callback_metrics)
    if trainer.is_last_batch:  # the epoch's means are complete, but Lightning has not computed them yet
        values |= trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]
    return numbers_among(values)


def numbers_among(values: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in values.items()
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }


def set_monitored_values(trainer: Any, values: dict[str, float]) -> None:
    device = trainer.strategy.root_device
    trainer.callback_metrics.update({name: torch.tensor(v, device=device) for name, v in values.items()})


def after_each_batch(trainer: Any, callback: Any) -> None:
    """Call its after_batch(). on_train_batch_end() would precede the module's, which may update an EMA."""
    connector = trainer._logger_connector

    def end_batch() -> None:
        type(connector).on_batch_end(connector)
        if trainer.training and callback in trainer.callbacks:  # the learning rate finder takes callbacks out
            callback.after_batch(trainer)

    connector.on_batch_end = end_batch


def set_plateau_rates(trainer: L.Trainer, rates: list[list[float]]) -> None:
    """ReduceLROnPlateau changes the rates after a validation, and so after that step was saved."""
    if any(isinstance(config.scheduler, ReduceLROnPlateau) for config in trainer.lr_scheduler_configs):
        for optimizer, own in zip(trainer.optimizers, rates, strict=False):
            for group, rate in zip(optimizer.param_groups, own, strict=False):
                group["lr"] = rate


class Skipping:
    """A batch sampler that leaves out its first batches."""

    def __init__(self, batches: Any, skip: int) -> None:
        self.batches, self.skip = batches, skip

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.batches, self.skip, None)

    def __len__(self) -> int:
        return len(self.batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)


def skip_trained_batches(trainer: Any) -> None:
    """On resuming, Lightning would give a plain DataLoader's first batches again, and never its last."""
    progress, loop = trainer.fit_loop.epoch_loop.batch_progress, trainer.fit_loop
    over = progress.is_last_batch or progress.current.processed >= trainer.num_training_batches
    plain = [
        loader
        for loader in loop._combined_loader.flattened
        if isinstance(loader, DataLoader) and loader.batch_sampler is not None
        if not hasattr(loader, "state_dict") and not isinstance(loader.dataset, IterableDataset)
    ]
    for loader in plain:
        sampler: Any
        for sampler in (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)):
            if hasattr(sampler, "set_epoch"):  # Lightning does this only after the workers have read ahead
                sampler.set_epoch(trainer.current_epoch)
        skip = 0 if over else progress.current.processed % len(loader)
        vars(loader).update(batch_sampler=Skipping(loader.batch_sampler, skip), _iterator=None)
    if plain:
        iter(loop._data_fetcher)
    for loader in plain:  # later epochs, and a validation on the same loader, get all batches
        vars(loader)["batch_sampler"].skip = 0
