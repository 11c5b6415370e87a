"""FairScale in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.optim.scaler import Scaler
from multinode.strategies.fairscale import sharding


class Engine:
    def __init__(self, model: nn.Module, optimizer: Optimizer, world_size: int) -> None:
        self.module, self.optimizer = sharding.wrap(model, optimizer, world_size)
        self.state = {"model": model, "optimizer": self.optimizer}

    def sync(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.module.no_sync()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        norm = sharding.clip(self.module, self.optimizer, max_norm, scaler)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
