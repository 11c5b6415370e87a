"""Muon for the bare loop: one matrix at a time, in float64, with no code of the product's."""

import re

import torch

HIDDEN = r"\b(blocks|layers)\.\d+\."  # the blocks of the gpt task and of a Llama


class PlainMuon(torch.optim.AdamW):
    def __init__(self, net, groups, betas):
        super().__init__(groups, betas=betas)
        self.momenta = {
            weight: torch.zeros_like(weight)
            for name, weight in net.named_parameters()
            if weight.requires_grad and weight.dim() == 2 and re.search(HIDDEN, name)
        }

    @torch.no_grad()
    def step(self):
        lr, decay, (beta, _) = (self.param_groups[0][name] for name in ("lr", "weight_decay", "betas"))
        for weight, momentum in self.momenta.items():
            momentum.mul_(beta).add_(weight.grad)
            x = (weight.grad + beta * momentum).double()
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
            weight -= lr * (decay * weight + 0.2 * max(weight.shape) ** 0.5 * x)
            weight.grad = None  # so AdamW leaves it alone
        super().step()
