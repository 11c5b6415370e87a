"""single.py's loop as Lightning's hooks, for the five lightning_*.py scripts."""

import math
import os
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from data import load_datasets, train_loader, val_loader
from flags import Flags
from job import Signals, requeue_after
from model import ADAMW, GPT, learning_rate, parameter_groups
from run import Log, begin_checkpoint, due, finish_checkpoint, newest_checkpoint


class LitGPT(L.LightningModule):
    def __init__(self, flags: Flags) -> None:
        super().__init__()
        self.flags = flags
        self.train_set, self.val_set = load_datasets(flags)
        torch.manual_seed(flags.seed)
        self.model = GPT(flags)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(parameter_groups(self.model), **ADAMW)

    def train_dataloader(self) -> DataLoader:
        # Lightning restores the step, but not the place in the data.
        done, world_size = self.global_step, self.trainer.world_size
        return train_loader(self.train_set, self.flags, done, self.global_rank, world_size)

    def val_dataloader(self) -> DataLoader:
        return val_loader(self.val_set, self.flags, self.global_rank, self.trainer.world_size)

    def on_train_start(self) -> None:
        offset = self.global_step * self.trainer.world_size + self.global_rank
        torch.manual_seed(self.flags.seed + 1 + offset)  # or all ranks would drop the same units

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = learning_rate(self.global_step + 1, self.flags)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        return self.model(inputs, targets).mean()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # The Trainer's gradient_clip_val raises an error for a fused optimizer in bf16.
        self.norm = nn.utils.clip_grad_norm_(self.parameters(), self.flags.grad_clip or math.inf)

    def gradient_norm(self) -> Tensor:
        return self.norm

    def validation_step(self, batch: list[Tensor]) -> Tensor:
        """This batch's share of the mean loss of all samples."""
        inputs, targets, counts = batch
        return (self.model(inputs, targets) * counts).sum() / len(self.val_set)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning counts batches to know when to step. On another number of ranks, the saved count is wrong.
        batches = checkpoint["global_step"] * self.trainer.accumulate_grad_batches
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        for counts in (progress["total"], progress["current"]):
            counts.update(ready=batches, started=batches, processed=batches, completed=batches - 1)


class LogAndSave(L.Callback):
    """What single.py does after each step. ModelCheckpoint can leave half of a sharded checkpoint behind."""

    def __init__(self, flags: Flags, signals: Signals) -> None:
        self.flags, self.signals, self.stop = flags, signals, 0
        self.losses: list[Tensor] = []
        self.val_losses: list[Tensor] = []

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.signals.listen()  # Lightning has put in a handler for TERM that ends the job without a save
        # To learn of that TERM, it would also wait for the GPU before every batch. It has no public switch.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        self.cpu_group = dist.new_group(backend="gloo")  # its small messages never wait for the GPU
        self.metrics = Log(self.flags, trainer.global_step, trainer.global_rank)

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, *batch: Any) -> None:
        self.losses.append(outputs["loss"])  # which Lightning has divided by the accumulation
        if len(self.losses) < trainer.accumulate_grad_batches:
            return
        flags, step = self.flags, trainer.global_step

        # A signal reaches the ranks at different steps. One that stopped alone would leave the rest waiting.
        received = torch.tensor(self.signals.received)
        dist.all_reduce(received, dist.ReduceOp.MAX, group=self.cpu_group)
        self.stop = int(received)
        stopping = self.stop > 0 or step == flags.last_step
        saving = stopping or due(step, flags.checkpoint_every)
        if saving or due(step, flags.log_every):
            loss = sum_over_ranks(self.losses) / trainer.world_size
            lr = learning_rate(step, flags)
            self.metrics.write(step, loss=loss, grad_norm=module.gradient_norm(), lr=lr)
        self.losses.clear()
        if saving:
            # On every rank: each may have shards to write, and this waits for all of them.
            trainer.save_checkpoint(begin_checkpoint(flags.run, step) / "state.ckpt", weights_only=False)
            if trainer.is_global_zero:
                finish_checkpoint(flags.run, step)
        if stopping:
            trainer.should_stop = True
            if step < flags.max_steps and not due(step, flags.eval_every):
                trainer.limit_val_batches = 0  # or Lightning would validate once more before it stops

    def on_validation_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, *batch: Any) -> None:
        self.val_losses.append(outputs)

    def on_validation_end(self, trainer: L.Trainer, module: Any) -> None:
        self.metrics.write(trainer.global_step, val_loss=sum_over_ranks(self.val_losses))
        self.val_losses.clear()

    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        self.metrics.close()
        dist.barrier()  # a rank that exits while another still saves or sends can abort the job
        if trainer.is_global_zero and trainer.global_step < self.flags.last_step:
            requeue_after(self.stop)


def sum_over_ranks(values: list[Tensor]) -> Tensor:
    total = torch.stack(values).sum()
    dist.all_reduce(total)  # on every rank: under `if rank == 0`, a collective hangs
    return total


def trainer_options(flags: Flags, device: torch.device, world_size: int) -> dict[str, Any]:
    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    accumulation = flags.global_batch_size // (flags.batch_size * world_size)
    return {
        "accelerator": device.type,
        "devices": ranks_per_node,
        "num_nodes": world_size // ranks_per_node,
        "accumulate_grad_batches": accumulation,
        "max_steps": flags.last_step,
        "val_check_interval": (flags.eval_every or flags.max_steps) * accumulation,  # in batches, not steps
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # weights that are gathered in inference mode cannot be trained afterwards
        "use_distributed_sampler": False,  # the loaders give each rank its share already
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,  # it would fill Slurm's log
        "enable_model_summary": False,
    }


def checkpoint_to_resume(flags: Flags) -> Path | None:
    _, checkpoint = newest_checkpoint(flags.run)
    return checkpoint / "state.ckpt" if checkpoint else None
