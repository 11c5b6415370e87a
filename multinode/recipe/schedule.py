"""How long a run is, and its learning rate at each step."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from multinode.errors import InputError
from multinode.recipe.flags import Flags
from multinode.recipe.settings import Settings, spelled
from multinode.tasks import Task
from multinode.tasks.hooks import OwnSchedule

DEFAULT_STEPS = 1000


def resolve_length(flags: Flags, samples: int | None, global_batch_size: int) -> int:
    if flags.epochs:
        if not samples:
            raise InputError(
                "--epochs needs the size of the data, which a stream does not tell: use --max_steps"
            )
        flags.max_steps = max(1, math.ceil(round(flags.epochs * (samples / global_batch_size), 6)))
    flags.max_steps = flags.max_steps or DEFAULT_STEPS
    if flags.warmup_steps is None:
        flags.warmup_steps = flags.max_steps // 20
    if flags.schedule == "wsd" and flags.decay_steps is None:
        flags.decay_steps = flags.max_steps // 5
    return flags.max_steps


def lr_factor(step: int, flags: Flags, task: Task) -> float:
    """The share of the peak rate at a step, counted from 1."""
    warmup, length = flags.warmup_steps or 0, flags.max_steps or DEFAULT_STEPS
    if isinstance(task, OwnSchedule):
        return float(task.lr_factor(step, length))
    if step <= warmup:
        return step / warmup
    start = max(warmup, length - (flags.decay_steps or 0)) if flags.schedule == "wsd" else warmup
    progress = 0 if flags.schedule == "constant" else min(1, max(0, step - start) / max(1, length - start))
    left = (1 + math.cos(math.pi * progress)) / 2 if flags.schedule == "cosine" else 1 - progress
    return flags.min_lr_ratio + (1 - flags.min_lr_ratio) * left


def describe_jump(settings: Settings, done: int) -> list[str]:
    """A warning if changed flags give the next step another rate than the run was heading for."""
    flags, task, stored = settings.flags, settings.task, settings.stored
    names = ("lr", "max_steps", "warmup_steps", "schedule", "min_lr_ratio", "decay_steps")
    keys = {name: spelled(name, vars(task)) for name in names}
    old = Flags(**{name: stored[key] for name, key in keys.items() if key in stored})
    step = min(done + 1, old.max_steps or done)
    before, after = old.lr * lr_factor(step, old, task), flags.lr * lr_factor(done + 1, flags, task)
    drift = abs(after - flags.lr * lr_factor(done + 2, flags, task))  # a short decay takes large steps anyway
    if done >= (flags.max_steps or 0) or abs(after - before) <= max(0.1 * before, 1.01 * drift):
        return []
    times = f", {after / before:.2g} times as high" if before else ""
    return [
        f"Warning: the learning rate jumps from {before:.2e} to {after:.2e}{times}. "
        "To avoid the jump, use --schedule=wsd, and --branch_from a checkpoint before the decay."
    ]


class Schedule(LRScheduler):
    """lr_factor() as a scheduler. Its only state is the step, so a resumed run may change the rest."""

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
