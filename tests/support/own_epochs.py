"""A loop over epochs, with randomness in its data, its model, its epoch's start and its validation.

It prints all that it trains on. With --fault=SIGTERM:5, the last rank gets that signal in step 5. With
--accumulation=0, an epoch is one step.
"""

import itertools
import os
import random
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import multinode
import multinode.data.loaders

FLAGS = dict(word[2:].split("=") for word in sys.argv[1:])
KIND, STEP = FLAGS.get("fault", "none:0").split(":")
ACCUMULATION, NOISE = int(FLAGS.get("accumulation", 1)), int(FLAGS.get("noise", 1))


class Augmented(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, torch.full([4], index / 24) + NOISE * torch.rand(4)


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in random.sample(range(job.rank, 24, 2), 12))


class Counting:
    """A sampler that counts its own epochs."""

    def __init__(self, count):
        self.epoch, self.count = 0, count

    def __len__(self):
        return len(order)

    def __iter__(self):
        self.epoch = self.count(self.epoch)
        return iter(random.Random(self.epoch).sample(order, len(order)))


def make_loader(kind):
    size, own = 6 // job.world_size, torch.Generator().manual_seed(job.rank)
    if kind == "counting":
        return DataLoader(Augmented(), size, sampler=Counting(lambda epoch: epoch + 1))
    if kind == "hidden":  # its count is in no attribute
        return DataLoader(Augmented(), size, sampler=Counting(lambda _, n=itertools.count(): next(n)))  # noqa: B008
    if kind == "in place":
        return DataLoader(Augmented(), size, sampler=order)
    if kind == "stream":
        return DataLoader(Stream(), size)
    if kind == "generator":
        return DataLoader(range_of_rank, size, shuffle=True, generator=own)
    if kind == "stateful":
        return StatefulDataLoader(range_of_rank, size, shuffle=True)
    if kind == "shuffled":
        return DataLoader(range_of_rank, size, shuffle=True)
    if kind == "slow":
        multinode.data.loaders.REPLAY_SECONDS = 0
    workers = {
        "num_workers": 1,
        "persistent_workers": kind == "persistent",
        "multiprocessing_context": "fork",
    }
    if kind == "distributed":
        workers = {}
    return DataLoader(Augmented(), size, sampler=DistributedSampler(Augmented()), **workers)


class Wrapper(torch.optim.Optimizer):
    """Like SAM, it leaves the momentum to an optimizer that it holds."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.AdamW(self.param_groups, lr=0.1)

    def step(self):
        self.base.step()


def show(what, value):
    print(f"result {job.rank} {what}: {value}\n", end="", flush=True)


job = multinode.join(accelerator="cpu")
dist.init_process_group(job.backend)
torch.manual_seed(job.rank), random.seed(job.rank)
range_of_rank = torch.utils.data.Subset(Augmented(), range(job.rank, 24, job.world_size))
order = list(range_of_rank.indices)
loader = make_loader(FLAGS["loader"])
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1)))
optimizer = (
    Wrapper(model.parameters()) if "extras" in FLAGS else torch.optim.AdamW(model.parameters(), lr=0.1)
)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "total": 0.0}
if "extras" in FLAGS:
    import torchmetrics

    state |= {"mean": torchmetrics.MeanMetric(), "head": nn.Linear(1, 1)}
if "second" in FLAGS:
    second = iter(DataLoader(range(99)))

checkpoints = multinode.Checkpoints(job, FLAGS.get("folder", "runs/run"))
options = {name: int(FLAGS[name]) for name in FLAGS.keys() & {"every", "check_order"}}
epochs = multinode.Epochs(checkpoints, state, int(FLAGS.get("epochs", 3)), **options)
for epoch in epochs:
    if isinstance(loader.sampler, DistributedSampler):
        loader.sampler.set_epoch(epoch)
    if FLAGS["loader"] == "in place":
        random.shuffle(order)
    if "extras" in FLAGS and epoch == 0:
        state["head"].requires_grad_(False)
    scheduler.step()
    state["total"], scale = 0.0, random.random()
    for number, (indices, x) in epochs.enumerate(loader):
        loss = scale * model(x).square().mean()
        loss.backward()
        if ACCUMULATION and (number + 1) % ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
        state["total"] += loss.item()
        if "extras" in FLAGS:
            state["mean"].update(loss.detach())
        if "second" in FLAGS:
            next(second)
        show(f"{epoch} {number} samples", indices.tolist())
        show(f"{epoch} {number} loss", loss.item())
        if (job.rank, job.step) == (job.world_size - 1, int(STEP)):
            checkpoints.latest()  # so that the test knows which save is whole
            os.kill(os.getpid(), signal.Signals[KIND])
    if not ACCUMULATION:
        optimizer.step()
        optimizer.zero_grad()
    validation = model.module(next(iter(DataLoader(Augmented())))[1]).item()
    show(f"{epoch} end", validation)
    show(f"{epoch} total", state["total"])
    if "extras" in FLAGS:
        show(f"{epoch} extras", (state["mean"].compute().item(), state["head"].weight.requires_grad))
job.finish()
dist.barrier()  # the group is still the script's own
dist.destroy_process_group()
