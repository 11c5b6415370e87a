"""What Lightning's own callbacks need from a checkpoint when every start of a script resumes."""

from typing import Any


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
