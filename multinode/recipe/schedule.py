"""The learning rate at each step."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from multinode.recipe.flags import Flags
from multinode.tasks import Task
from multinode.tasks.hooks import OwnSchedule


def lr_factor(step: int, flags: Flags, task: Task) -> float:
    """The share of the peak rate at a step, counted from 1."""
    warmup, length = flags.warmup_steps, flags.max_steps
    assert warmup is not None and length is not None  # the plan has decided both
    if isinstance(task, OwnSchedule):
        return float(task.lr_factor(step, length))
    if step <= warmup:
        return step / warmup
    start = max(warmup, length - (flags.decay_steps or 0)) if flags.schedule == "wsd" else warmup
    progress = 0 if flags.schedule == "constant" else min(1, max(0, step - start) / max(1, length - start))
    left = (1 + math.cos(math.pi * progress)) / 2 if flags.schedule == "cosine" else 1 - progress
    return flags.min_lr_ratio + (1 - flags.min_lr_ratio) * left


def describe_jump(old: Flags, new: Flags, task: Task, done: int) -> list[str]:
    """A warning if changed flags give the next step another rate than the run was heading for."""
    before = old.lr * lr_factor(min(done + 1, old.max_steps or done), old, task)
    after, later = (new.lr * lr_factor(step, new, task) for step in (done + 1, done + 2))
    drift = abs(after - later)  # a short decay takes large steps anyway
    if done >= (new.max_steps or 0) or abs(after - before) <= max(0.1 * before, 1.01 * drift):
        return []
    times = f", {after / before:.2g} times as high" if before else ""
    return [
        f"Warning: the learning rate jumps from {before:.2e} to {after:.2e}{times}. "
        "To avoid the jump, use --schedule=wsd, and --branch_from a checkpoint before the decay."
    ]


class Schedule(LRScheduler):
    """lr_factor() as a scheduler. Its only state is the step, so a resumed run may change its flags."""

    follows_step = True

    def __init__(self, optimizer: Optimizer, flags: Flags, task: Task) -> None:
        self.flags, self.task = flags, task
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [peak * lr_factor(self.last_epoch + 1, self.flags, self.task) for peak in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
