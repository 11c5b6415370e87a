"""Its runs have step 6 of one rank: project_loaders, and project_stream with --stream=1."""

import os
import signal
import sys

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset

from multinode.lightning import Autosave, Checkpoints, join, placement
from multinode.strategies import for_lightning

FLAGS = dict(word[2:].split("=") for word in sys.argv[1:])
POINTS = torch.arange(12.0)[:, None]


class Stream(IterableDataset):
    def __iter__(self):
        return (POINTS[index] + torch.rand(1) / 2 for index in torch.randperm(12))


class Meter:
    total = 0.0


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.meter, self.outputs = torch.nn.Linear(1, 1), Meter(), []

    def train_dataloader(self):
        if "stream" in FLAGS:
            return [DataLoader(Stream(), 3)]
        own = torch.Generator().manual_seed(1)
        return [DataLoader(POINTS, 3, shuffle=True, **options) for options in ({}, {"generator": own}, {})]

    def training_step(self, batch):
        x = torch.cat(batch)
        loss = self.net(x + torch.rand(1)).square().mean()
        self.meter.total += loss.item()
        self.outputs.append(loss.item())
        print("rank 0:", *x.flatten().tolist(), loss.item(), flush=True)
        if self.global_step + 2 == int(FLAGS.get("stop", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
        return loss

    def on_train_epoch_end(self):
        print("rank 0:", self.meter.total, *self.outputs, flush=True)
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001, momentum=0.9)


job = join(accelerator="cpu")
autosave = Autosave(Checkpoints(job, "runs/run"))
L.seed_everything(0)
options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"], False)
options["strategy"] = for_lightning("ddp", job) if "stream" in FLAGS else "ddp"
trainer = L.Trainer(**placement(job), accelerator="cpu", callbacks=[autosave], max_epochs=3, **options)
trainer.fit(Module(), ckpt_path=autosave.latest())
job.finish()
