"""FSDP in Lightning. ModelParallelStrategy is its name for fully_shard(); FSDPStrategy is the older FSDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
from lightning.pytorch.strategies import ModelParallelStrategy

from multinode.cluster.job import Job
from multinode.strategies import fsdp
from multinode.strategies.lightning import Base
from multinode.strategies.vanilla import need_elementwise
from multinode.tasks.model import Model


class Strategy(Base, ModelParallelStrategy):
    def __init__(self, model: Model, job: Job) -> None:
        # Under "auto", the ranks of a node would be taken for tensor parallelism, and share no gradients.
        super().__init__(model, job, data_parallel_size=job.world_size, tensor_parallel_size=1)

    def build(self) -> None:
        fsdp.shard(self.trained, self.job)

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        need_elementwise(self.optimizers[0], "fsdp")

    @contextmanager
    def block_backward_sync(self) -> Iterator[Any]:
        fsdp.before_backward(self.trained, last=False)
        yield
        fsdp.before_backward(self.trained, last=True)
