"""FairScale in Lightning, which dropped its own support in version 2."""

from contextlib import AbstractContextManager
from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy

from multinode.lightning.strategy import JobStrategy
from multinode.strategies.fairscale import sharding


class Strategy(JobStrategy, DDPStrategy):
    def configure_ddp(self) -> None:
        # The wrapper needs the optimizer, which DDPStrategy makes only afterwards.
        assert self.model and self.lightning_module
        self.copy_weights_from_rank_0()
        super().setup_optimizers(self.lightning_module.trainer)
        self.wrapped, self.oss = sharding.wrap(self.model, self.only_optimizer(), self.world_size)
        self.model = self.wrapped
        self.replace_optimizer(self.oss)
        # This serves gradient_clip_val. torch's clipping would see only this rank's share of the gradients.
        self.precision_plugin.clip_grad_by_norm = lambda _, value: self.clip_gradients(value)  # type: ignore[method-assign,assignment]

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        """Do nothing, since configure_ddp() has made the optimizer already."""

    def on_validation_end(self) -> None:
        # Lightning puts the wrapper in eval mode and leaves it there, where it reduces no gradients.
        if self.model is not self.lightning_module:
            self.wrapped.training = True

    def block_backward_sync(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self.wrapped.no_sync()

    def clip_gradients(self, max_norm: float) -> None:
        self.grad_norm = sharding.clip(self.wrapped, self.oss, max_norm, self.scaler)
