"""DDP in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.parallel import DistributedDataParallel

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.ddp import keep_gradients_in_buckets, options
from multinode.strategies.vanilla import Base
from multinode.tasks.model import Model


class Strategy(Base):
    def __init__(self, model: Model, job: Job) -> None:
        model.materialize(job.device)
        self.module, self.optimizer = model, model.make_optimizer()
        if job.world_size > 1:  # alone, DDP would only copy the gradients
            self.module = DistributedDataParallel(model, **options(model))
            keep_gradients_in_buckets(self.optimizer, model)
        self.state = State(model, self.optimizer)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        if last or not isinstance(self.module, DistributedDataParallel):
            return nullcontext()
        return self.module.no_sync()
