"""Dynamic loss scaling for fp16, and skipping a step whose gradient is not finite.

The rule is that of torch's GradScaler. That class looks only at one rank's gradients, or at one mesh's, and
DeepSpeed and FairScale bring their own. This one decides by the norm of the whole gradient, which every rank
has under every strategy. Reading it makes the CPU wait for the GPU once in each step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from multinode.cluster.job import Job
from multinode.optim.norm import by_mesh


class Scaler:
    """With neither `fp16` nor `skip`, it does nothing."""

    optional = True  # a checkpoint that was saved without it still resumes

    def __init__(
        self, job: Job, fp16: bool = False, skip: bool = False, initial: float = 2.0**16, window: int = 2000
    ) -> None:
        self.job, self.fp16, self.active, self.window = job, fp16, fp16 or skip, window
        self.loss_scale = initial if fp16 else 1.0
        self.good_steps = self.skipped = 0
        self.overflows: set[int] = set()  # the steps that were skipped only because the scale was too large

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply the loss by the loss scale, since small gradients would round to zero in fp16.

        The term 0 * loss turns the gradient into NaN if the loss is not finite, so that the step is skipped.
        """
        return loss * (self.loss_scale + 0 * loss.detach()) if self.active else loss

    def unscale(self, model: nn.Module) -> None:
        if self.fp16:
            for weights in by_mesh(model.parameters()):
                torch._foreach_mul_([weight.grad for weight in weights], 1 / self.loss_scale)  # type: ignore[misc]

    def update(self, norm: Tensor, model: nn.Module | None = None) -> None:
        """If the norm is not finite, drop the model's gradients, so that the optimizer changes nothing."""
        if not self.active:
            return
        if norm.isfinite():
            self.good_steps += 1
            self.loss_scale *= 2 if self.fp16 and self.good_steps % self.window == 0 else 1
            return
        self.good_steps, self.skipped = 0, self.skipped + 1
        if self.loss_scale > 1:
            self.overflows.add(self.job.step)
            self.loss_scale /= 2
        if model is not None:
            nn.Module.zero_grad(model)

    def values(self) -> dict[str, float]:
        """The loss scale and the count of skipped steps, for a line of metrics."""
        values = {"loss_scale": self.loss_scale} if self.fp16 else {}
        return values | ({"skipped": self.skipped} if self.active else {})

    def state_dict(self) -> dict[str, Any]:
        return self.values() | {"good_steps": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.good_steps, self.skipped = state["good_steps"], state["skipped"]
        self.loss_scale = state.get("loss_scale", self.loss_scale) if self.fp16 else 1.0
