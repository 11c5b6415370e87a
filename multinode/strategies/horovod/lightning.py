"""Horovod in Lightning. The lightning-horovod package no longer imports, so this stands in for it."""

from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy

from multinode.strategies.horovod import ring
from multinode.strategies.lightning import Base


class Strategy(Base, DDPStrategy):
    """Gradients go through Horovod. Lightning's own small exchanges use torch's gloo group, as under DDP."""

    def configure_ddp(self) -> None:
        ring.join(self.job)  # and the model stays unwrapped

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        self.wrapped = ring.wrap(self.trained, self.optimizers[0])
        self.optimizers = [self.wrapped]

    def clip_gradients(self, max_norm: float) -> None:
        ring.wait_for_gradients(self.wrapped)  # else it would clip this rank's own, not their mean
        super().clip_gradients(max_norm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.wrapped.skip_synchronize():  # the last backward pass and the clipping run inside step()
            return super().optimizer_step(*args, **kwargs)
