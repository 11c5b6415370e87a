"""A user's Lightning project under our FSDP, whose batch has an attribute."""

import lightning as L
import torch

import multinode
from multinode import strategies
from multinode.lightning import placement


class Pair(dict):
    def to(self, device):
        moved = Pair(x=self["x"].to(device))
        moved.y = self.y.to(device)
        return moved


def collate(samples):
    batch = Pair(x=torch.stack(samples))
    batch.y = batch["x"].sum(1, keepdim=True)
    return batch


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        print(f"batch {batch_idx} is a {type(batch).__name__} on {batch.y.device.type}\n", end="", flush=True)
        return (self.layer(batch["x"]) - batch.y).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


job = multinode.join(accelerator="cuda")
torch.manual_seed(0)
strategy = strategies.for_lightning("fsdp", job)
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = L.Trainer(**placement(job), accelerator="cuda", strategy=strategy, max_epochs=1, **options)
trainer.fit(Module(), torch.utils.data.DataLoader(list(torch.eye(4)), collate_fn=collate))
job.finish()
