"""Tell two rings of points apart. Make it your own, and run: python vanilla.py --task=task.py"""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from multinode import Task


class Rings(Task):
    hidden: int = 256  # a field becomes a flag: --hidden=512

    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, self.hidden), nn.GELU(), nn.Linear(self.hidden, 2))

    def datasets(self) -> tuple[TensorDataset, TensorDataset]:
        points = 3 * torch.randn(5000, 2)
        labels = (points.norm(dim=1) > 3.5).long()
        return TensorDataset(points[:4500], labels[:4500]), TensorDataset(points[4500:], labels[4500:])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(model(points), labels)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        points, labels = batch
        return {"accuracy": (model(points).argmax(1) == labels).float().mean()}
