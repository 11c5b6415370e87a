"""FairScale in Lightning, which dropped its own support in version 2. Each rank optimizes some parameters.

sbatch lightning_fairscale.sh --flags
"""

import math
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from flags import Flags, read_flags
from job import Signals, choose_device, find_rank, uses_bf16
from lightning_module import LitGPT, LogAndSave, checkpoint_to_resume, trainer_options
from model import ADAMW, parameter_groups


class ShardedGPT(LitGPT):
    def configure_optimizers(self) -> OSS:
        return OSS(parameter_groups(self.model), optim=torch.optim.AdamW, **ADAMW)

    def on_before_optimizer_step(self, optimizer: OSS) -> None:
        # torch's clip_grad_norm_() would see only the gradients that this rank has kept.
        self.norm = optimizer.clip_grad_norm(self.flags.grad_clip or math.inf)


class FairScaleStrategy(DDPStrategy):
    def configure_ddp(self) -> None:
        # The wrapper needs the optimizer, which DDPStrategy makes only afterwards.
        assert self.lightning_module
        super().setup_optimizers(self.lightning_module.trainer)
        # With its default buckets, optimizer.zero_grad() leaves old gradients behind, and nothing says so.
        self.wrapped = ShardedDataParallel(self.lightning_module, self.optimizers, reduce_buffer_size=0)
        self.model = self.wrapped

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        """configure_ddp() has done this."""

    def block_backward_sync(self) -> Any:
        return self.wrapped.no_sync()  # exchange the gradients only after a step's last batch

    def on_validation_end(self) -> None:
        # Lightning leaves the wrapper in eval mode, where it would exchange no gradients any more.
        self.wrapped.training = True


def main() -> None:
    signals = Signals()
    _, world_size = find_rank()
    flags = read_flags(Flags, world_size)
    device = choose_device(flags)

    module = ShardedGPT(flags)
    strategy = FairScaleStrategy()
    trainer = L.Trainer(
        strategy=strategy,
        precision="bf16-mixed" if uses_bf16(flags, device) else "32-true",
        # This reads what find_rank() has set. SLURMEnvironment would save from inside a signal handler.
        plugins=[TorchElasticEnvironment()],
        callbacks=[LogAndSave(flags, signals)],
        **trainer_options(flags, device, world_size),
    )
    trainer.fit(module, ckpt_path=checkpoint_to_resume(flags))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
