"""What vanilla.py asks of a strategy, and what some strategies ask of the model and the optimizer."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.checkpoint.state import State
from multinode.errors import InputError
from multinode.optim.muon import Muon
from multinode.optim.scaler import Scaler
from multinode.strategies import elementwise


class Engine(Protocol):
    module: nn.Module  # the model, wrapped
    optimizer: Optimizer
    state: State  # for Checkpoints

    def sync(self, last: bool) -> AbstractContextManager[object]:
        """Wrap a forward and backward pass. Gradients need to be exchanged only in a step's last pass."""

    def backward(self, loss: Tensor) -> None: ...

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        """Unscale, clip, update the weights and clear the gradients. Returns the norm before clipping."""


def need_elementwise(optimizer: Optimizer, strategy: str) -> Optimizer:
    """Refuse an optimizer that needs whole weights, for a strategy that gives it a slice of each."""
    if type(optimizer) is torch.optim.AdamW:  # the default is known to work, so it needs no trial
        return optimizer
    if isinstance(optimizer, Muon) and strategy == "fsdp":  # our Muon gathers each matrix itself
        return optimizer
    if problem := elementwise.problem(optimizer, flat=strategy == "deepspeed"):
        raise InputError(
            f"Under --strategy={strategy}, as under tensor, pipeline and context parallel, each rank holds "
            f"only a slice of every weight, and {type(optimizer).__name__} cannot work on slices: {problem}. "
            "Use an optimizer such as AdamW or SGD, or train the whole model under ddp, fairscale or horovod."
        )
    return optimizer


def need_enough_tensors(groups: list[dict[str, Any]], world_size: int) -> None:
    if (tensors := sum(len(group["params"]) for group in groups)) < world_size:
        raise InputError(
            f"--strategy=fairscale shards by whole tensors, and {tensors} are too few for {world_size} ranks"
        )
