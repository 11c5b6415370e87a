"""Horovod in Lightning. The lightning-horovod package no longer imports, so this stands in for it."""

from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from multinode.cluster.job import Job, parts_of
from multinode.lightning.strategy import JobStrategy
from multinode.strategies.horovod import ring


class Strategy(JobStrategy, DDPStrategy):
    """Gradients go through Horovod. Lightning's own small exchanges use torch's group, as under DDP."""

    def __init__(self, job: Job, **options: Any) -> None:
        parts_of(job).group.open(backend="gloo")  # two NCCL communicators on one GPU can deadlock
        super().__init__(job, **options)

    def configure_ddp(self) -> None:
        self.copy_weights_from_rank_0()
        ring.join(self.job)  # the model needs no wrapper under Horovod

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        self.trainer, plain = trainer, self.only_optimizer()
        self.wrapped = ring.wrap(trainer.lightning_module, plain, trainer.accumulate_grad_batches)
        self.replace_optimizer(self.wrapped)

    def post_backward(self, closure_loss: Tensor) -> None:
        # Clipping and the hooks must see the mean gradient, so we wait for it after a step's last pass.
        if not self.trainer.fit_loop._should_accumulate():
            ring.wait_for_gradients(self.wrapped)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.wrapped.skip_synchronize():  # the last backward pass and the clipping run inside step()
            return super().optimizer_step(*args, **kwargs)
