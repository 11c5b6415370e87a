"""A Lightning project of your own, with multinode in four added and two changed lines.

python examples/own_lightning.py --devices=2      two processes on this machine
sbatch submit.sh examples/own_lightning.py        2 nodes x 4 GPUs, requeued until it is done

Run it again, on any number of ranks, and it goes on from its newest checkpoint.
"""

import argparse
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from multinode.lightning import Autosave, Checkpoints, join, placement  # added


class Classifier(L.LightningModule):
    """This and the data module know nothing of multinode."""

    trainer: Any

    def __init__(self, log_every: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 2))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        if (step := self.global_step + 1) % self.hparams["log_every"] == 0:
            self.print(
                f"step {step}  loss {self.trainer.strategy.reduce(loss.detach().clone()):.6f}", flush=True
            )
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.9)]


class Rings(L.LightningDataModule):
    trainer: Any

    def setup(self, stage: str) -> None:
        self.points = 3 * torch.randn(2880, 2, generator=torch.Generator().manual_seed(0))

    def loader(self, points: Tensor, shuffle: bool) -> DataLoader[Any]:
        rings = TensorDataset(points, (points.norm(dim=1) > 3.5).long())
        return DataLoader(rings, batch_size=240 // self.trainer.world_size, shuffle=shuffle)

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.points[:2400], shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.points[2400:], shuffle=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tell two rings of points apart.")
    parser.add_argument("--folder", default="runs/rings", help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save_every", type=int, default=100)
    parser.add_argument("--log_every", type=int, default=20)
    parser.add_argument("--devices", type=int, help="processes to start, if no launcher does")
    parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--timeout", type=float, default=300, help="seconds until a stuck rank is named")
    args = parser.parse_args()

    job = join(devices=args.devices, accelerator=args.accelerator, timeout=args.timeout)  # added
    autosave = Autosave(Checkpoints(job, args.folder), every=args.save_every)  # added
    L.seed_everything(0)
    trainer = L.Trainer(
        **placement(job),  # changed, with autosave among the callbacks
        callbacks=[autosave, EarlyStopping("val_loss", strict=False)],
        accelerator=args.accelerator,
        strategy="ddp",  # or multinode.strategies.for_lightning("fsdp", job), for portable checkpoints
        max_steps=args.steps,
        default_root_dir=args.folder,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(args.log_every), datamodule=Rings(), ckpt_path=autosave.latest())  # changed
    job.finish()  # added
