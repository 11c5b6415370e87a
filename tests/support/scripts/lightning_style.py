import os
import sys
import time

import common
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.Model()

    def training_step(self, _):
        step = self.global_step + 1
        common.strike(step)
        # Lightning saves inside its signal handler, which hangs unless all ranks are between two collectives.
        if step == 7 and os.environ.get("SLURM_PLUGIN") and "SLURM_RESTART_COUNT" not in os.environ:
            print("waiting for USR1")
            time.sleep(100)
        loss = self.model(common.batch(step))["loss"]
        common.report(step, loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


trainer = L.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_steps=common.STEPS,
    callbacks=[ModelCheckpoint(".", "saved", enable_version_counter=False)],
    plugins=[SLURMEnvironment()] if os.environ.get("SLURM_PLUGIN") else None,
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Module(), range(common.SAVE_EVERY), ckpt_path="saved.ckpt" if "--resume" in sys.argv else None)
