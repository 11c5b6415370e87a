"""FairScale in Lightning, which dropped its own support in version 2."""

from contextlib import AbstractContextManager
from typing import Any

import lightning as L
from lightning.pytorch.strategies import DDPStrategy

from multinode.run.state import State
from multinode.strategies.fairscale import sharding
from multinode.strategies.lightning import Base


class Strategy(Base, DDPStrategy):
    def configure_ddp(self) -> None:
        # The wrapper needs the optimizer, which DDPStrategy makes only afterwards.
        assert self.model and self.lightning_module
        super().setup_optimizers(self.lightning_module.trainer)
        self.wrapped, self.oss = sharding.wrap(self.model, self.optimizers[0], self.world_size)
        self.model, self.optimizers = self.wrapped, [self.oss]

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        """Done in configure_ddp()."""

    def on_validation_end(self) -> None:
        # Lightning puts the wrapper in eval mode and leaves it there, where it reduces no gradients.
        self.wrapped.training = True

    def block_backward_sync(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self.wrapped.no_sync()

    def clip_gradients(self, max_norm: float) -> None:
        self.grad_norm = sharding.clip(self.oss, max_norm)

    def make_state(self) -> State:
        return State(self.trained, self.oss.optim)  # the inner optimizer has this rank's share
