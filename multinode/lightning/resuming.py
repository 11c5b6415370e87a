"""What Lightning's own callbacks need from a checkpoint when every start of a script resumes."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import GradientAccumulationScheduler


def stopped_early(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Left alone, Lightning would train one more epoch at each start."""
    saved = checkpoint.get("callbacks", {})
    states = [saved.get(callback.state_key, {}) for callback in trainer.early_stopping_callbacks]
    return any(state.get("stopping_reason") or state.get("stopped_epoch") for state in states)


def is_over(trainer: Any, checkpoint: dict[str, Any]) -> bool:
    """Whether nothing is left to train once the checkpoint's epoch has ended."""
    epochs, steps = checkpoint["epoch"] + 1, checkpoint["global_step"]
    enough = epochs >= (trainer.min_epochs or 0) and steps >= (trainer.min_steps or 0)
    limit = 0 <= trainer.max_epochs <= epochs or 0 <= trainer.max_steps <= steps
    return limit or (enough and stopped_early(trainer, checkpoint))


def keep_best_checkpoints(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """ModelCheckpoint forgets its best score if its folder changes, as a logger's version_<n> does."""
    for callback in trainer.checkpoint_callbacks:
        if "dirpath" in (state := checkpoint.get("callbacks", {}).get(callback.state_key, {})):
            state["dirpath"] = callback.dirpath


def set_accumulation(trainer: Any) -> None:
    """The scheduler does that at an epoch's start, which Lightning skips in the epoch that it resumes."""
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            callback.on_train_epoch_start(trainer)


def allow_lost_outputs(trainer: Any, say: Callable[[str], None]) -> None:
    """Hooks often stack outputs that they have collected in the epoch, and no checkpoint has those.

    If the job begins with that epoch's end, such a hook would fail at every start.
    """

    def allow_once(owner: Any) -> None:
        def hook(*arguments: Any) -> None:
            del owner.on_train_epoch_end
            try:
                owner.on_train_epoch_end(*arguments)
            except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
                say(
                    f"Warning: {type(owner).__name__}.on_train_epoch_end() is left out for this epoch, whose "
                    f"batches an earlier job has trained. It raised {type(error).__name__}: {error}"
                )

        owner.on_train_epoch_end = hook

    for owner in [trainer.lightning_module, *trainer.callbacks]:
        if not type(owner).__module__.startswith(("lightning.", "multinode.")):
            allow_once(owner)
