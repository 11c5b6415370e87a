"""A regression whose task opts in to tensor and pipeline parallel."""

import torch
from torch import nn

from multinode import PipelineParallel, Task, TensorParallel


class Splittable(Task, TensorParallel, PipelineParallel):
    def datasets(self):
        x = torch.randn(250, 8, generator=torch.Generator().manual_seed(0))
        samples = list(zip(x, x.sin().sum(1, keepdim=True), strict=True))
        return samples[:200], samples[200:]

    def build_model(self):
        blocks = [nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(3)]
        return nn.Sequential(*blocks, nn.Linear(8, 1))

    def blocks(self, model):
        return list(model)[:3]

    def loss(self, model, batch):
        return self.pipeline_loss(model(self.pipeline_input(batch)), batch)

    def tensor_plan(self, model):
        return {"*.0": "colwise", "*.2": "rowwise"}

    def pipeline_modules(self, model):
        return list(model)

    def pipeline_input(self, batch):
        return batch[0]

    def pipeline_loss(self, output, batch):
        return nn.functional.mse_loss(output, batch[1])
