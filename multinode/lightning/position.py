"""Where a Trainer stands in its loops. This file uses Lightning's private names for them.

Lightning's own way to resume inside an epoch leaves out hooks, batches and validations. So we have it begin
the saved epoch as it would any other, and then move its counters on to the saved batch.
"""

import builtins
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync

STAGES = ("ready", "started", "processed", "completed")
PLACES = {  # (is a method of the epoch loop, the method's name, our hook runs before it)
    "before the data is set up": (False, "setup_data", True),
    "before the first iterator": (False, "_load_combined_loader_states", True),
    "after on_train_start": (False, "on_run_start", False),
    "before on_train_epoch_start": (False, "on_advance_start", True),
    "after on_train_epoch_start": (False, "advance", True),
    "before an epoch's batches": (True, "on_run_start", False),
    "before a batch": (True, "advance", True),
    "after a batch": (True, "on_advance_end", True),
}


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


def add_hook(trainer: Any, callback: L.Callback, place: str, hook: Callable[[Any], None]) -> None:
    """Have Lightning's loops call hook(trainer) at one of the PLACES, where callbacks have no hook."""
    in_epoch_loop, method, comes_first = PLACES[place]
    loop = trainer.fit_loop.epoch_loop if in_epoch_loop else trainer.fit_loop
    original = getattr(type(loop), method)  # taken from the class, so a second fit() does not hook it twice

    def hooked(*arguments: Any) -> None:
        active = callback in trainer.callbacks  # the learning rate finder takes callbacks out
        if active and comes_first:
            hook(trainer)
        original(loop, *arguments)
        if active and not comes_first:
            hook(trainer)

    setattr(loop, method, hooked)


def validation_follows(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def in_epoch(fit_loop: dict[str, Any]) -> bool:
    """Whether this state was saved after an epoch's start, and before the hooks of its end."""
    epochs = fit_loop["epoch_progress"]["total"]
    return bool(epochs["processed"] < epochs["started"])


def at_last_batch(fit_loop: dict[str, Any]) -> bool:
    return bool(fit_loop["epoch_loop.batch_progress"]["is_last_batch"])


def complete_batch(fit_loop: dict[str, Any]) -> None:
    for counts in (fit_loop["epoch_loop.batch_progress"][span] for span in ("total", "current")):
        counts["completed"] = counts["processed"]


def complete_epoch(fit_loop: dict[str, Any]) -> None:
    for counts in fit_loop["epoch_progress"].values():
        counts["completed"] = counts["processed"] = counts["started"]


def hold_back_a_step(fit_loop: dict[str, Any]) -> None:
    """At max_steps Lightning would not start at all, though the last validation may still be due."""
    fit_loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"][
        "completed"
    ] -= 1
    fit_loop["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"] -= 1


def forget_restart(trainer: Any) -> None:
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop):
        loop.on_iteration_done()


def go_to_epoch_start(trainer: Any) -> None:
    epochs = trainer.fit_loop.epoch_progress
    epochs.load_state_dict(counters(*[epochs.total.processed] * len(STAGES)))
    forget_restart(trainer)


def go_to_batch(trainer: Any, fit_loop: dict[str, Any]) -> None:
    trainer.fit_loop.load_state_dict(fit_loop)
    forget_restart(trainer)
    trainer.fit_loop._data_fetcher.fetched = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    trainer._logger_connector._first_loop_iter = False  # in a first batch, self.log() starts its sums anew


def leave_a_batch(trainer: Any) -> None:
    """If the epoch has shrunk to no more than the trained batches, go back so that its last batch is next."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.current
    if progress.ready >= trainer.num_training_batches:
        progress.increment_by(trainer.num_training_batches - 1 - progress.ready)


def finish_step(trainer: Any, validate: bool) -> None:
    """Do what Lightning does after a step: validate if that is due, and step ReduceLROnPlateau."""
    loop = trainer.fit_loop.epoch_loop
    if validate and loop.batch_progress.current.ready:  # on more ranks, the position may round down to 0
        type(loop).on_advance_end(loop, trainer.fit_loop._data_fetcher)
    else:
        loop._batches_that_stepped += 1


def load_again(trainer: Any, path: Path, whole: bool) -> None:
    """Load the checkpoint again. Without `whole`, Lightning's start-up restores the loops and optimizers."""
    connector = trainer._checkpoint_connector
    load = connector.restore if whole else connector._restore_modules_and_callbacks
    load(path, weights_only=False)  # the first load has applied the user's weights_only to this file


def monitored_values(trainer: L.Trainer) -> dict[str, float]:
    """What callbacks can monitor. Lightning saves none of it, so EarlyStopping would miss it on resuming."""
    return {
        name: float(value)
        for name, value in trainer.callback_metrics.items()
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }


def set_monitored_values(trainer: L.Trainer, values: dict[str, float]) -> None:
    device = trainer.strategy.root_device
    trainer.callback_metrics.update({name: torch.tensor(v, device=device) for name, v in values.items()})


def logged_sums(trainer: Any) -> dict[str, Any]:
    """What self.log(on_epoch=True) has added up in this epoch so far, and the options of each such call."""
    found = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.meta.on_epoch and not result.has_reset:
            options = dict(vars(result.meta))
            sync, reduce = options.pop("_sync"), options.pop("reduce_fx")
            found[key] = {
                "options": options,
                "reduce": (reduce.__name__, reduce in (sum, min, max)),
                "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only, "_group": sync.group},
                "sums": {name: getattr(result, name).detach().clone() for name in result.metric_state},
            }
    return found


def set_logged_sums(trainer: Any, saved: dict[str, Any]) -> None:
    for key, entry in saved.items():
        name, is_builtin = entry["reduce"]
        meta = _Metadata(**entry["options"], reduce_fx=getattr(builtins if is_builtin else torch, name))
        meta.sync = _Sync(fn=trainer.strategy.reduce, **entry["sync"])
        result: Any = _ResultMetric(meta, is_tensor=bool(entry["sums"]))
        vars(result).update(entry["sums"], _update_count=1)
        if not entry["sums"]:  # a metric of torchmetrics, whose own sums are among the module's attributes
            result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
        trainer.fit_loop.epoch_loop._results[key] = result.to(trainer.strategy.root_device)


def drop_logged_sums(trainer: Any, keys: Iterable[str]) -> None:
    for key in keys:
        trainer.fit_loop.epoch_loop._results.pop(key, None)
