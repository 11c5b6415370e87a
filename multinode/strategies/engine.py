"""What vanilla.py asks of DeepSpeed, FairScale and Horovod, which insist on running parts of a step."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.checkpoint.state import State
from multinode.errors import InputError
from multinode.optim.scaler import Scaler


class Engine(Protocol):
    module: nn.Module  # the model, wrapped
    optimizer: Optimizer
    state: State  # for Checkpoints

    def sync(self, last: bool) -> AbstractContextManager[object]:
        """Goes around a forward and backward pass. Gradients need be exchanged only in a step's last."""

    def backward(self, loss: Tensor) -> None: ...

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        """Unscale, clip, update the weights and clear the gradients. Returns the norm before clipping."""


def need_elementwise(optimizer: Optimizer, strategy: str) -> Optimizer:
    """For strategies that give the optimizer a slice of each weight."""
    name = type(optimizer).__name__
    if name not in ("Adam", "AdamW", "SGD", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam", "Lion"):
        raise InputError(
            f"--strategy={strategy} shows the optimizer slices of weights, and {name} is not known to give "
            "the same result on those. Tensor, pipeline and context parallel do that too. Use an optimizer "
            "such as AdamW or SGD, or train the whole model under ddp, fairscale or horovod."
        )
    return optimizer
