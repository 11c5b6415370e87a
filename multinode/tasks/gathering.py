"""Gather a tensor's rows from all data ranks, for GlobalBatch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Gathering:
    def __init__(self, group: Any) -> None:
        """With one data rank there is no group."""
        self.group = group
        self.padding: bool | None = None  # in a validation, whether this rank's batch is padding

    def validate(self, padding: bool) -> None:
        self.padding = padding

    def train(self) -> None:
        self.padding = None

    @torch.compiler.disable
    def gather(self, rows: Tensor) -> Tensor:
        if self.group is None:
            return rows
        if self.padding is None:  # in training, every rank has the same number of rows
            return AllGather.apply(rows, self.group)
        shares: list[Any] = [None] * self.group.size()
        dist.all_gather_object(shares, (rows[:0] if self.padding else rows).cpu(), self.group)
        return torch.cat(shares).to(rows.device)


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any) -> Tensor:
        context.group, shares = group, [rows.new_empty(rows.shape) for _ in range(group.size())]
        dist.all_gather(shares, rows.contiguous(), group)
        return torch.cat(shares)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank's loss depends on these rows. The strategy's mean over the ranks undoes this sum.
        dist.all_reduce(total := gradient.contiguous().clone(), group=context.group)
        return total.chunk(context.group.size())[context.group.rank()], None
