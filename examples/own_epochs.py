"""A loop over epochs and batches, with multinode in the seven numbered lines.

python examples/own_epochs.py --devices=2      two processes on this machine
sbatch submit.sh examples/own_epochs.py        2 nodes x 4 GPUs, requeued until it is done

Stop it at any batch and run it again, and it goes on with the next one.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import multinode  # 1

parser = argparse.ArgumentParser(description="Tell two rings of points apart.")
parser.add_argument("--folder", default="runs/epochs", help="for the checkpoints")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--save_every", type=int, default=0, help="steps; with 0, the job chooses")
parser.add_argument("--devices", type=int, help="processes to start, if no launcher does")
parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu", "cuda"])
args = parser.parse_args()

job = multinode.join(devices=args.devices, accelerator=args.accelerator)  # 2
dist.init_process_group(job.backend)

torch.manual_seed(0)
points = 3 * torch.randn(2400, 2)
dataset = TensorDataset(points, (points.norm(dim=1) > 3.5).long())
sampler: DistributedSampler[int] = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=240 // job.world_size, sampler=sampler)
net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 2))
model = nn.parallel.DistributedDataParallel(net.to(job.device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.9)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # 3
checkpoints = multinode.Checkpoints(job, args.folder)  # 4
epochs = multinode.Epochs(checkpoints, state, args.epochs, every=args.save_every)  # 5
for epoch in epochs:
    sampler.set_epoch(epoch)
    for number, (x, y) in epochs.enumerate(loader):  # 6
        loss = nn.functional.cross_entropy(model(x.to(job.device)), y.to(job.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        job.say(f"step {job.step}  epoch {epoch}  batch {number}  loss {loss.item():.6f}")
    scheduler.step()
job.finish()  # 7
