"""Two views of a point must find each other in the batch. The task uses every hook but those that split."""

import torch
import torchmetrics
from torch import nn

import multinode


class Contrastive(
    multinode.Task,
    multinode.GlobalBatch,
    multinode.ExactMetrics,
    multinode.OwnSchedule,
    multinode.ParameterGroups,
):
    def datasets(self):
        x, noise = torch.randn(2, 253, 8, generator=torch.Generator().manual_seed(0))
        samples = list(zip(x, x + noise / 2, (x[:, 0] > 0.8).long(), strict=True))
        return samples[:200], samples[200:]

    def build_model(self):
        return nn.ModuleDict({"encode": nn.Linear(8, 6), "frozen_by_its_rate": nn.LayerNorm(6)})

    def loss(self, model, batch):
        left, right = (model["frozen_by_its_rate"](model["encode"](view)) for view in batch[:2])
        multinode.log(length=model["encode"](batch[0]).norm(dim=1).mean())
        similarity = self.gather(left) @ self.gather(right).T
        return nn.functional.cross_entropy(similarity, torch.arange(len(similarity)))

    def make_metrics(self):
        return {"f1": torchmetrics.F1Score("binary"), "auroc": torchmetrics.AUROC("binary")}

    def predictions(self, model, batch):
        return model["encode"](batch[0])[:, 0].sigmoid(), batch[2]

    def lr_factor(self, step, steps):
        return 1 / step

    def parameter_group(self, name):
        return {"lr_scale": 0} if name.startswith("frozen_by_its_rate") else {}
