"""DDP in Lightning."""

from lightning.pytorch.strategies import DDPStrategy

from multinode.cluster.job import Job
from multinode.strategies.ddp import options
from multinode.strategies.lightning import Base
from multinode.tasks.model import Model


class Strategy(Base, DDPStrategy):
    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job, **options(model))

    def configure_ddp(self) -> None:
        if self.job.world_size > 1:  # alone, DDP would only copy the gradients
            super().configure_ddp()
