"""The gpt task, with the optimizer that --kind names."""

import torch

from multinode.tasks.gpt import GPTTask


class Shrinking(torch.optim.AdamW):
    """A subclass with a constructor of its own, whose step differs from AdamW's."""

    def __init__(self, groups, lr, *, factor):
        super().__init__(groups, lr)
        self.factor = factor

    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for group in self.param_groups:
            for weight in group["params"]:
                weight.mul_(self.factor)
        return loss


class Optimizers(GPTTask):
    kind: str = "Shrinking"

    def optimizer(self, groups, lr):
        if self.kind == "Shrinking":
            return Shrinking(groups, lr, factor=0.99)
        return getattr(torch.optim, self.kind)(groups, lr)
