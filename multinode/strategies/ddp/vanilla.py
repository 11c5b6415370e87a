"""DDP in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.parallel import DistributedDataParallel

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.ddp import options
from multinode.strategies.vanilla import Base
from multinode.tasks.model import Model


class Strategy(Base):
    def __init__(self, model: Model, job: Job) -> None:
        model.materialize(job.device)
        # Alone, there is nobody to exchange gradients with, and DDP would only copy them.
        self.module = DistributedDataParallel(model, **options(model)) if job.world_size > 1 else model
        self.optimizer = model.make_optimizer()
        self.state = State(model, self.optimizer)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        if last or not isinstance(self.module, DistributedDataParallel):
            return nullcontext()
        return self.module.no_sync()
