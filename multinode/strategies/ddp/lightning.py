"""DDP in Lightning."""

import lightning as L
from lightning.pytorch.strategies import DDPStrategy

from multinode.cluster.job import Job
from multinode.strategies.ddp import keep_gradients_in_buckets, options
from multinode.strategies.lightning import Base
from multinode.tasks.model import Model


class Strategy(Base, DDPStrategy):
    def __init__(self, model: Model, job: Job) -> None:
        super().__init__(model, job, **options(model))

    def configure_ddp(self) -> None:
        if self.job.world_size > 1:  # alone, DDP would only copy the gradients
            super().configure_ddp()

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        if self.job.world_size > 1:
            keep_gradients_in_buckets(self.optimizers[0], self.trained)
