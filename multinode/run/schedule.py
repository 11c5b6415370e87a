"""How long a run is, and its learning rate at each step."""

import math

from torch.optim import Optimizer

from multinode.flags import Flags

DEFAULT_STEPS = 1000


class Schedule:
    def __init__(self, flags: Flags, steps_per_epoch: float) -> None:
        if flags.epochs:
            flags.max_steps = max(1, math.ceil(round(flags.epochs * steps_per_epoch, 6)))
        self.length = flags.max_steps = flags.max_steps or DEFAULT_STEPS
        if flags.warmup_steps is None:
            flags.warmup_steps = self.length // 20
        self.warmup = flags.warmup_steps

    def factor(self, step: int) -> float:
        """The share of the peak rate at a step, counted from 1."""
        if step <= self.warmup:
            return step / self.warmup
        progress = (step - self.warmup) / (self.length - self.warmup)
        return 0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2

    def apply(self, optimizer: Optimizer, step: int) -> None:
        # With no scheduler object, there is no state to save and none to go stale on resuming.
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.factor(step)
