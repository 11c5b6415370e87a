"""Its runs: epochs_stopped has step 6 of two ranks, and epochs_finished had --epochs=1 on one."""

import os
import random
import signal
import sys

import torch
from torch.utils.data import DataLoader, Dataset

import multinode

FLAGS = dict(word[2:].split("=") for word in sys.argv[1:])


class Augmented(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(1) / 2


job = multinode.join(accelerator="cpu")
torch.distributed.init_process_group(job.backend)
torch.manual_seed(job.rank), random.seed(job.rank)
own = torch.Generator().manual_seed(job.rank)
loader = DataLoader(Augmented(), 3, shuffle=True, generator=own, num_workers=1, multiprocessing_context="fork")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
state = {"model": model, "optimizer": optimizer, "total": 0.0}
epochs = multinode.Epochs(multinode.Checkpoints(job, "runs/run"), state, int(FLAGS.get("epochs", 3)))
for epoch in epochs:
    state["total"], scale = 0.0, random.random()
    for number, x in epochs.enumerate(loader):
        loss = scale * model(x + torch.rand(1)).square().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        state["total"] += loss.item()
        numbers = epoch, number, *x.flatten().tolist(), state["total"]
        os.write(1, f"rank {job.rank}: {' '.join(map(str, numbers))}\n".encode())
        if job.step + 1 == int(FLAGS.get("stop", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
job.finish()
