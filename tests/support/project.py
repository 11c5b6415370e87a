"""A Lightning project that writes down all that a resume could change.

python project.py [--plain=1] --case=NAME [--data=NAME] [--strategy=NAME] [--fault=TERM:STEP or error:STEP]
It trains 3 epochs of 3 batches. A fault strikes in the first step from STEP on, and TERM-validating in the
validation after it. With --plain, nothing of multinode takes part.
"""

import collections
import dataclasses
import enum
import fractions
import logging
import os
import random
import signal
import sys
import time

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

import multinode
from multinode.cluster.job import parts_of
from multinode.lightning import Autosave, Checkpoints, join, placement, quiet

OPTIONS = dict(word[2:].split("=") for word in sys.argv[1:])
CASE, (FAULT, STEP) = OPTIONS["case"], OPTIONS.get("fault", "none:99").split(":")
DATA, BATCHES = OPTIONS.get("data", "shuffled"), int(OPTIONS.get("batches", 3))
DEVICE = OPTIONS.get("accelerator", "cpu")
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
POINTS = torch.randn(4 * BATCHES, 3, generator=torch.Generator().manual_seed(0))
ORDER = list(range(len(POINTS)))


def noise():
    return 0 if DATA == "fixed" else (torch.rand(()) + np.random.rand() + random.random()) / 10


class Augmented(Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + (0 if DATA in ("stateful", "persistent", "slow") else noise())


class Streamed(IterableDataset):
    def __iter__(self):
        return (POINTS[index] + noise() for index in torch.randperm(len(POINTS)))


class Counting:
    """A loader with a state and no length, whose place differs between the ranks."""

    def __init__(self):
        self.place = {"first": 5 * RANK, "given": 0}

    def __iter__(self):
        while self.place["given"] < BATCHES:
            self.place["given"] += 1
            yield POINTS.roll(self.place["first"] + self.place["given"], 0)[:4] + noise()
        self.place = {"first": self.place["first"] * 2 + 1, "given": 0}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


class Counted:
    """A sampler that counts its own epochs, in an attribute or where nobody can see it."""

    epoch = 0

    def __len__(self):
        return len(POINTS)

    def __iter__(self):
        owner = Counted if DATA == "hidden" else self
        owner.epoch += 1
        return iter(random.Random(owner.epoch).sample(range(len(POINTS)), len(POINTS)))


def training_data():
    if DATA in ("counted", "hidden", "wrapped"):
        workers = {"num_workers": 1, "multiprocessing_context": "fork"} if DATA == "counted" else {}
        return DataLoader(Augmented(), 2 if DATA == "wrapped" else 4, sampler=Counted(), **workers)
    if DATA == "mixed":  # Lightning reads these ahead, since one has no length
        return [DataLoader(Streamed(), 1), DataLoader(Augmented(), 4, shuffle=True)]
    if DATA == "in place":  # in the first epoch, the workers start before the list is shuffled
        return DataLoader(Subset(Augmented(), ORDER), 4, num_workers=1, multiprocessing_context="fork")
    if DATA == "cycled":  # the second begins again within an epoch
        return [DataLoader(Augmented(), 1, shuffle=True), DataLoader(Augmented(), 4, shuffle=True)]
    if DATA == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Augmented(), 4, shuffle=True)
    if DATA == "resampled":
        return DataLoader(POINTS + noise(), 4, shuffle=True)
    if DATA == "split":
        return DataLoader(POINTS, 4, sampler=DistributedSampler(POINTS, RANKS, RANK))
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    return {
        "fixed": DataLoader(POINTS, 4),
        "shuffled": DataLoader(Augmented(), 4, shuffle=True),
        "generator": DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(RANK)),
        "workers": DataLoader(Augmented(), 4, shuffle=True, **workers),
        "slow": DataLoader(Augmented(), 4, shuffle=True, **workers),
        "persistent": DataLoader(Augmented(), 4, shuffle=True, persistent_workers=True, **workers),
        "streamed": DataLoader(Streamed(), 4),
        "counting": Counting(),
        "two": [DataLoader(Augmented(), 4, shuffle=True), DataLoader(POINTS[:8], 4)],
    }[DATA]


class Meter:
    total = 0.0


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4) if CASE == "swa" else nn.Tanh())
        self.dropout, self.head = nn.Dropout(0 if DATA == "fixed" else 0.2), nn.Linear(4, 1)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("epochs", torch.zeros(()))
        self.outputs, self.arrays, self.meter = [], collections.defaultdict(list), Meter()
        self.error, self.validations = torchmetrics.MeanAbsoluteError(), 0

    def note(self, what, *numbers):
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        words = map(float, (self.current_epoch, self.global_step, *rates, *numbers))
        os.write(1, f"note {RANK} {what} {' '.join(map(str, words))}\n".encode())

    def train_dataloader(self):
        return training_data()

    def on_train_epoch_start(self):
        self.scale = (lambda x: x) if self.current_epoch % 2 else torch.sin  # which no checkpoint can hold
        self.epochs += 10  # and this must not be done twice
        if DATA == "in place":
            random.shuffle(ORDER)

    def training_step(self, batch):
        x = sum(batch) if DATA in ("two", "cycled", "mixed") else batch
        if DATA == "split":
            self.note("samples", *((x[:, None] == POINTS).all(2).nonzero()[:, 1]))
            self.note("draws", torch.rand(()), np.random.rand(), random.random())
        y = self.head(self.dropout(self.backbone(self.scale(x))))
        loss = (y - 1 - noise()).square().mean()
        self.log("train_loss", 5.0 + self.current_epoch, on_step=False, on_epoch=True, batch_size=1)
        self.log("mean_loss", loss, on_step=True, on_epoch=True, batch_size=1, sync_dist=RANKS > 1)
        self.log("step_loss", loss.detach(), batch_size=1, sync_dist=RANKS > 1)
        self.error(y, torch.ones_like(y))
        self.log("error", self.error, on_step=False, on_epoch=True)
        self.trainer.callback_metrics["own"] = 0.5
        self.outputs.append(torch.Size() if CASE == "objects" else loss.detach())
        self.arrays["y"].append(y.detach().cpu().numpy())
        self.meter.total += loss.item()
        self.note("batch", loss.detach(), self.average, self.epochs, self.validations)
        return loss

    def on_train_batch_end(self, *_):
        self.average.lerp_(self.trainer.callback_metrics["step_loss"], 0.5)

    def validation_step(self, x):
        self.log("val_loss", 1.0 + self.current_epoch + noise() / 10, batch_size=1, sync_dist=RANKS > 1)
        self.validations += 1

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.note("validation", self.trainer.callback_metrics["val_loss"])

    def on_train_epoch_end(self):
        if CASE == "failing end":
            raise ValueError("the user's own error")
        self.epochs += 1
        logged = (self.trainer.callback_metrics[name] for name in ("mean_loss_epoch", "step_loss", "error"))
        collected = torch.stack(self.outputs).mean(), np.concatenate(self.arrays["y"]).sum(), self.meter.total
        self.log("falling", -1.0 * self.current_epoch)
        self.note("epoch", *logged, *collected)
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam((p for p in self.parameters() if p.requires_grad), lr=0.02)
        plateau = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)}
        plateau["monitor"] = "train_loss" if CASE in ("no validation", "empty validation") else "val_loss"
        alone = CASE in ("swa", "unfreezing", "short last step")
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.9), *([] if alone else [plateau])]


@dataclasses.dataclass(slots=True)
class Record:
    loss: float


Stage, Phase = collections.namedtuple("Stage", "rate"), enum.Enum("Phase", "EARLY LATE")
# A resume must not write a later choice into the first one of these.
CHOICES = [(Record(number), [number], {"rate": number}, Stage(number), Phase(number)) for number in (1, 2)]


class WithHelpers(Module):
    """The names of its helpers are not in the bytecode of the hook that reads them."""

    def __init__(self):
        super().__init__()
        self.last, self.records, self.meters = Record(0.0), [], {"fixed": Meter()}
        self.lazy, self.rng = collections.defaultdict(Meter), np.random.default_rng(0)
        self.register_buffer("queue", torch.zeros(0))
        self.meter.log = logging.getLogger()  # which no checkpoint can hold
        self.record, self.listed, self.named, self.stage, self.phase = CHOICES[0]
        self.decay = np.float32(1)

    def training_step(self, batch):
        self.note("choice", self.record.loss, *self.listed, self.named["rate"], self.stage.rate, self.decay)
        self.note("phase", self.phase is Phase.LATE)
        self.record, self.listed, self.named, self.stage, self.phase = CHOICES[self.global_step % 2]
        self.decay *= np.float32(0.5)
        loss = super().training_step(batch)
        self.queue = torch.cat([self.queue, loss.detach()[None]])
        self.last.loss += self.rng.random()
        self.records.append(Record(loss.item()))
        for meter in (self.meters["fixed"], self.lazy["loss"]):
            meter.total += loss.item()
        return loss

    @torch.no_grad()
    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        totals = self.meters["fixed"].total, self.lazy["loss"].total, self.queue.sum()
        self.note("helpers", self.last.loss, *totals, *(record.loss for record in self.records))


class WithNewParts(Module):
    def training_step(self, batch):
        if self.global_step == 1:
            self.dropout, self.adapter = nn.Identity(), nn.Linear(1, 1)
        return super().training_step(batch)


class WithNetwork(Module):
    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters(logger=False)


class WithObject(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["meter"] = fractions.Fraction(1, 3)


class SlowWriter(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        time.sleep(0.2)
        super().save_checkpoint(*arguments, **options)


class Fault(L.Callback):
    """It comes before Autosave, and so before the ranks agree on signals."""

    def on_train_batch_start(self, trainer, *_):
        if FAULT == "error" and trainer.global_step + 1 >= int(STEP):
            raise ValueError("the planned fault")
        if FAULT == "TERM" and trainer.global_step + 1 >= int(STEP):
            os.kill(os.getpid(), signal.SIGTERM)

    def on_validation_batch_start(self, trainer, module, batch, index):
        if FAULT == "TERM-validating" and trainer.global_step >= int(STEP) and index == 1:
            os.kill(os.getpid(), signal.SIGTERM)


class Shrinking(L.Callback):
    def on_train_start(self, trainer, module):
        module.head.weight.data /= 2


quiet()
best = callbacks.ModelCheckpoint(monitor="train_loss", save_on_train_epoch_end=True)
if CASE == "improving":
    best = callbacks.ModelCheckpoint(monitor="falling", save_last=True, save_top_k=int(OPTIONS["top"]))
own = {
    "early stop": [callbacks.EarlyStopping("train_loss", patience=1)],
    "accumulation": [callbacks.GradientAccumulationScheduler({1: 2})],
    "finder": [
        callbacks.LearningRateFinder(num_training_steps=20, early_stop_threshold=None, update_attr=False)
    ],
    "start hook": [Shrinking()],
    "averaging": [callbacks.EMAWeightAveraging(decay=0.5)],
    "swa": [callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)],
    "unfreezing": [callbacks.BackboneFinetuning(1)],
}.get(CASE, [])
options = {"max_epochs": int(OPTIONS.get("epochs", 3)), "accelerator": DEVICE, "enable_progress_bar": False}
options |= {"callbacks": [Fault(), best, *own], "default_root_dir": "plain" if "plain" in OPTIONS else "logs"}
options |= {
    "frequent validation": {"val_check_interval": 1},
    "max steps": {"max_steps": 8, "val_check_interval": 2},
    "short last step": {"accumulate_grad_batches": 2},
}.get(CASE, {})
options |= {"reload_dataloaders_every_n_epochs": 2} if DATA == "resampled" else {}
options |= {"plugins": [AsyncCheckpointIO(SlowWriter())]} if CASE == "async" else {}
if "plain" in OPTIONS:
    os.environ["LOCAL_RANK"] = str(RANK)
    options |= {"devices": RANKS, "strategy": "ddp"}
else:
    job = join(accelerator=DEVICE)
    autosave = Autosave(Checkpoints(job, "runs/run"), every=int(OPTIONS.get("every", 1)))
    options["callbacks"].append(autosave)
    name = OPTIONS.get("strategy")
    plugins = options.get("plugins", [])
    options |= placement(job) | {"strategy": multinode.strategies.for_lightning(name, job) if name else "ddp"}
    options["plugins"] = [*options["plugins"], *plugins]
    if DATA == "slow":
        multinode.data.loaders.REPLAY_SECONDS = 0
    if OPTIONS.get("signalled"):
        multinode.data.replay.AFTER_SIGNAL = 0
        parts_of(job).phases.on_mark(
            lambda phase, _: phase == "loading data" and os.kill(os.getpid(), signal.SIGUSR1)
        )
if CASE == "start hook":
    del Module.on_train_epoch_start  # which by itself has the checkpoint loaded again
    Module.scale = torch.sin
L.seed_everything(0, verbose=False)
kinds = {"helpers": WithHelpers, "network": lambda: WithNetwork(nn.Linear(1, 1)), "object": WithObject}
module = (kinds | {"new parts": WithNewParts}).get(CASE, Module)()
L.seed_everything(RANK, verbose=False)
trainer = L.Trainer(**options, use_distributed_sampler=DATA == "wrapped", enable_model_summary=False)
path = None if "plain" in OPTIONS else autosave.latest()
validation_data = None if CASE == "no validation" else DataLoader(POINTS, 4)
validation_data = [] if CASE == "empty validation" else validation_data
trainer.fit(
    module,
    val_dataloaders=validation_data,
    ckpt_path=path,
    weights_only=False if "trusted" in OPTIONS else None,
)
if trainer.is_global_zero:
    print("best", float(best.best_model_score), "after", trainer.global_step, flush=True)
if "plain" not in OPTIONS:
    job.finish()
