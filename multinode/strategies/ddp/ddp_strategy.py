"""DDP in Lightning. The options are those of DDPStrategy and DistributedDataParallel."""

import functools

import lightning as L
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from multinode.lightning.strategy import JobStrategy


class Strategy(JobStrategy, DDPStrategy):
    def configure_ddp(self) -> None:
        if self.job.world_size > 1:  # with a single rank, DDP would only copy the gradients
            super().configure_ddp()

    def _register_ddp_hooks(self) -> None:
        super()._register_ddp_hooks()
        if self._ddp_comm_hook and self.root_device.type == "cpu":  # Lightning ignores the hook on a CPU
            self.model.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)  # type: ignore[union-attr,operator]

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        # Lightning would do this on a side stream, and every backward pass would then wait for that stream.
        return DistributedDataParallel(model, **self._ddp_kwargs)

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        # Gradients that are set to None would accumulate in new memory beside DDP's buckets, so we zero them.
        # If parameters may go unused, we cannot: the optimizer skips None, but applies a zero.
        options = self._ddp_kwargs
        in_buckets = options.get("gradient_as_bucket_view") and not options.get("find_unused_parameters")
        if in_buckets and self.job.world_size > 1:
            for optimizer in self.optimizers:
                optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)  # type: ignore[method-assign]
