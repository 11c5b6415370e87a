"""Horovod in plain PyTorch."""

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.horovod import ring
from multinode.strategies.vanilla import Base
from multinode.tasks.model import Model


class Strategy(Base):
    def __init__(self, model: Model, job: Job) -> None:
        ring.join(job)
        model.materialize(job.device)
        self.module = model  # the optimizer puts its hooks on the parameters, and counts the passes itself
        self.optimizer = self.wrapped = ring.wrap(model, model.make_optimizer())
        self.state = State(model, self.optimizer)

    def clip_gradients(self, max_norm: float) -> None:
        ring.wait_for_gradients(self.wrapped)  # else it would clip this rank's own, not their mean
        super().clip_gradients(max_norm)

    def step(self) -> None:
        with self.wrapped.skip_synchronize():  # else it would average them a second time
            super().step()
