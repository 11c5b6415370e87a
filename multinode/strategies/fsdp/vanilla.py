"""FSDP in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies import fsdp
from multinode.strategies.vanilla import Base, need_elementwise
from multinode.tasks.model import Model


class Strategy(Base):
    module: Model

    def __init__(self, model: Model, job: Job) -> None:
        fsdp.shard(model, job)
        self.module = model  # fully_shard() changes the model in place
        self.optimizer = need_elementwise(model.make_optimizer(), "fsdp")  # now, over the shards
        self.state = State(model, self.optimizer)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        fsdp.before_backward(self.module, last)
        return nullcontext()
