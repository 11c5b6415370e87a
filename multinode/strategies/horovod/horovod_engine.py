"""Horovod in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.cluster.job import Job
from multinode.optim.clipping import clip
from multinode.optim.scaler import Scaler
from multinode.strategies.horovod import ring


class Engine:
    def __init__(self, model: nn.Module, optimizer: Optimizer, job: Job, accumulation: int) -> None:
        ring.join(job)
        self.module, self.optimizer = model, ring.wrap(model, optimizer, accumulation)
        self.state = {"model": model, "optimizer": self.optimizer}

    def sync(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()  # the optimizer has put hooks on the parameters, and counts the passes itself

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        ring.wait_for_gradients(self.optimizer)  # clipping needs their mean, and not this rank's own
        norm = clip(self.module, max_norm, scaler)
        with self.optimizer.skip_synchronize():  # step() would average them a second time
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm
