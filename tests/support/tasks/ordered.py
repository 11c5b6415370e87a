"""Two layers that every batch runs both of. From the pass FROM_PASS on, rank 1 runs them the other way round.

Their outputs are added, so the order does not change what one process computes.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from multinode import Task


class Pair(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.twist, self.passes = twist, 0
        self.layers = nn.ModuleList(nn.BatchNorm1d(8) if twist == "norms" else nn.Linear(8, 8) for _ in "ab")
        if twist == "unequal":
            self.layers[1] = nn.Sequential(nn.Linear(8, 20), nn.Linear(20, 8))
        self.layers.requires_grad_(twist != "frozen")

    def forward(self, x):
        self.passes += 1
        due = self.passes >= int(os.environ.get("FROM_PASS", 1))
        due = due and self.training != (self.twist == "validation")
        turned = due and dist.is_initialized() and (dist.get_rank() == 1 or self.twist == "all_ranks")
        if self.twist == "late_unused" and turned:
            return sum(nn.functional.linear(x, layer.weight) for layer in self.layers)  # without the biases
        return sum(self.layers[n](x).tanh() * (n + 1) for n in ((1, 0) if turned else (0, 1)))


class Ordered(Task):
    twist: str = "none"

    def build_model(self):
        return nn.Sequential(nn.Linear(8, 8, bias=False), Pair(self.twist), nn.Linear(8, 1))

    def blocks(self, model):
        return [model[1]] if self.twist in ("one_block", "late_unused") else list(model[1].layers)

    def datasets(self):
        x = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
        y = x.sum(1, keepdim=True)
        return TensorDataset(x[:48], y[:48]), TensorDataset(x[48:], y[48:])

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])
