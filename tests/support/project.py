"""A Lightning project that writes down all that a resume could change.

python project.py [--plain=1] --case=NAME [--strategy=NAME] [--fault=TERM:STEP or error:STEP]
It trains 3 epochs of 3 batches. A fault strikes in the first step from STEP on.
"""

import os
import signal
import sys

import lightning as L
import torch
from lightning.pytorch import callbacks
from torch.optim import lr_scheduler

import multinode
from multinode.lightning import Autosave, Checkpoints, join, placement, quiet

OPTIONS = dict(word[2:].split("=") for word in sys.argv[1:])
CASE, (FAULT, STEP) = OPTIONS["case"], OPTIONS.get("fault", "none:99").split(":")


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.outputs = []
        self.net = torch.nn.Linear(3, 1)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("epochs", torch.zeros(()))

    def note(self, what, *numbers):
        if self.global_rank == 0:
            rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            print("note", what, self.current_epoch, self.global_step, rate, *map(float, numbers), flush=True)

    def on_train_batch_start(self, *_):
        if FAULT == "error" and self.global_step + 1 >= int(STEP):
            raise ValueError("no")

    def training_step(self, x):
        loss = (self.net(x) - 1).square().mean()
        self.log("train_loss", 5.0 + self.current_epoch, on_step=False, on_epoch=True, batch_size=1)
        self.log("step_loss", loss.detach(), batch_size=1)
        self.trainer.callback_metrics["own"] = 0.5
        self.outputs.append(loss.detach())
        self.note("batch", loss.detach(), self.average, self.epochs)
        return loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.net.bias.detach()[0], 0.5)

    def validation_step(self, x):
        self.log("val_loss", 1.0 + self.current_epoch, batch_size=1)

    def on_train_epoch_end(self):
        self.epochs += 1
        self.note("epoch", *(self.trainer.callback_metrics[name] for name in ("train_loss", "step_loss")))
        if CASE == "outputs":
            self.log("mean", torch.stack(self.outputs).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)}
        plateau["monitor"] = "train_loss" if CASE == "no validation" else "val_loss"
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.9), plateau]


quiet()
best = callbacks.ModelCheckpoint(monitor="train_loss")
own = {
    "early stop": [callbacks.EarlyStopping("train_loss", patience=1)],
    "accumulation": [callbacks.GradientAccumulationScheduler({1: 2})],
    "finder": [
        callbacks.LearningRateFinder(num_training_steps=20, early_stop_threshold=None, update_attr=False)
    ],
    "averaging": [callbacks.EMAWeightAveraging()],
    "unfreezing": [callbacks.BackboneFinetuning()],
}.get(CASE, [])
options = {"max_epochs": int(OPTIONS.get("epochs", 3)), "accelerator": "cpu", "enable_progress_bar": False}
options |= {"callbacks": [best, *own], "default_root_dir": "plain" if "plain" in OPTIONS else "logs"}
options |= {"val_check_interval": 1} if CASE == "frequent validation" else {}
if "plain" not in OPTIONS:
    job = join(accelerator="cpu")
    options["callbacks"].append(autosave := Autosave(Checkpoints(job, "runs/run"), every=1))
    name = OPTIONS.get("strategy")
    options |= placement(job) | {"strategy": multinode.strategies.for_lightning(name, job) if name else "ddp"}
    if FAULT == "TERM":  # before the ranks agree on signals for the step
        begin_step = job.begin_step

        def strike(step):
            if step >= int(STEP):
                os.kill(os.getpid(), signal.SIGTERM)
            begin_step(step)

        job.begin_step = strike
torch.manual_seed(0)
data = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4)
trainer = L.Trainer(**options, use_distributed_sampler=False, enable_model_summary=False)
path = None if "plain" in OPTIONS else autosave.latest()
trainer.fit(Module(), data, None if CASE == "no validation" else data, ckpt_path=path)
if trainer.is_global_zero:
    print("best", float(best.best_model_score), "after", trainer.global_step, flush=True)
if "plain" not in OPTIONS:
    job.finish()
