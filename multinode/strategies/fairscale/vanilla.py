"""FairScale in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.fairscale import sharding
from multinode.strategies.vanilla import Base
from multinode.tasks.model import Model


class Strategy(Base):
    def __init__(self, model: Model, job: Job) -> None:
        model.materialize(job.device)
        self.wrapped, self.oss = sharding.wrap(model, model.make_optimizer(), job.world_size)
        self.module, self.optimizer = self.wrapped, self.oss
        self.state = State(model, self.oss.optim)  # the inner optimizer has this rank's share

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last else self.wrapped.no_sync()

    def clip_gradients(self, max_norm: float) -> None:
        self.grad_norm = sharding.clip(self.oss, max_norm)
