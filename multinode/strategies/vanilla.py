"""What vanilla.py asks of a strategy. As it stands, this is plain PyTorch on one process."""

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from multinode.errors import InputError
from multinode.run.state import State


class Base:
    module: nn.Module  # the model, wrapped
    optimizer: torch.optim.Optimizer
    state: State  # what a checkpoint holds
    grad_norm: Tensor  # of all ranks' gradient before clipping; known once step() has run

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[object]:
        """Goes around a forward and backward pass. Gradients need be exchanged only in a step's last."""
        return contextlib.nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_gradients(self, max_norm: float) -> None:
        self.grad_norm = clip(self.state.parameters.values(), max_norm)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


def clip(parameters: Iterable[Tensor], max_norm: float) -> Tensor:
    """clip_grad_norm_() in its two halves, so that the shards of FSDP exchange their norms only once."""
    weights = list(parameters)
    norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
    norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
    if max_norm:
        nn.utils.clip_grads_with_norm_(weights, max_norm, norm)
    return norm


def need_elementwise(optimizer: torch.optim.Optimizer, strategy: str) -> torch.optim.Optimizer:
    """For strategies that give the optimizer a slice of each weight."""
    name = type(optimizer).__name__
    if name not in ("Adam", "AdamW", "SGD", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam", "Lion"):
        raise InputError(
            f"--strategy={strategy} shows the optimizer slices of weights, and {name} is not known to give "
            "the same result on those. Use ddp, fairscale or horovod, or an optimizer such as AdamW or SGD."
        )
    return optimizer
