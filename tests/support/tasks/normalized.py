"""A small convolutional network with every kind of BatchNorm, which can also be split."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from multinode import Task, TensorParallel


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh_()


class Frozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.BatchNorm1d(6), nn.BatchNorm1d(6)

    def forward(self, x):
        return (self.right if torch.distributed.get_rank() else self.left)(x)


class Normalized(Task, TensorParallel):
    twist: str = "none"

    def __post_init__(self):
        self.unused_parameters = self.twist in ("unused", "branches")

    def build_model(self):
        # A bias before BatchNorm has no gradient but rounding errors, which Adam would magnify.
        first = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), Activated(4), Frozen(4), nn.GELU())
        second = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, momentum=0.3), nn.GELU())
        third = nn.Sequential(nn.Flatten(), nn.Linear(36, 6, bias=False), nn.BatchNorm1d(6, affine=False))
        head = nn.Sequential(nn.Linear(6, 4), nn.GELU(), nn.Linear(4, 1))
        if self.twist == "timm":
            from timm.layers import BatchNormAct2d

            first[1] = BatchNormAct2d(4, act_layer=nn.Tanh)
        if self.twist == "branches":
            third.append(Branches())
        model = nn.Sequential(first, second, third, head)
        if self.twist == "scripted":
            third[2] = torch.jit.script(third[2])
        return nn.SyncBatchNorm.convert_sync_batchnorm(model) if self.twist == "converted" else model

    def datasets(self):
        x = torch.randn(70, 2, 5, 5, generator=torch.Generator().manual_seed(0)) + 2
        y = x[:, 0].mean((1, 2))[:, None]
        return TensorDataset(x[:59], y[:59]), TensorDataset(x[59:], y[59:])

    def loss(self, model, batch):
        x = batch[0].requires_grad_(self.twist == "penalty")
        loss = nn.functional.mse_loss(model(x), batch[1])
        if self.twist == "penalty":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss

    def blocks(self, model):
        return list(model)

    def tensor_plan(self, model):
        return {"3.0": "colwise", "3.2": "rowwise"}
