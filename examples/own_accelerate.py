"""A loop under accelerate, which writes its own files into our checkpoints. The numbered lines are ours.

python examples/own_accelerate.py --devices=2      two processes on this machine
sbatch submit.sh examples/own_accelerate.py        2 nodes x 4 GPUs, requeued until it is done
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import multinode  # 1

parser = argparse.ArgumentParser(description="Tell two rings of points apart.")
parser.add_argument("--folder", default="runs/accelerate", help="for the checkpoints")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save_every", type=int, default=10)
parser.add_argument("--devices", type=int, help="processes to start, if no launcher does")
parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu", "cuda"])
args = parser.parse_args()

job = multinode.join(devices=args.devices, accelerator=args.accelerator)  # 2
accelerator = Accelerator(step_scheduler_with_optimizer=False)

torch.manual_seed(0)
points = 3 * torch.randn(2400, 2)
dataset = TensorDataset(points, (points.norm(dim=1) > 3.5).long())
model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.99)
model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

checkpoints = multinode.Checkpoints(job, args.folder)  # 3
if done := checkpoints.find() or 0:  # 4
    accelerator.load_state(checkpoints.latest())
# 5: this sampler divides the samples among the ranks, so the loader does not go through prepare().
sampler = multinode.StepSampler(
    job, len(dataset), batch_size=240 // job.world_size, global_batch_size=240, seed=0, done=done
)
batches = iter(DataLoader(dataset, batch_sampler=sampler))

for step in job.steps(done, args.steps):  # 6
    x, y = next(batches)
    loss = nn.functional.cross_entropy(model(x.to(accelerator.device)), y.to(accelerator.device))
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    scheduler.step()
    job.say(f"step {step}  loss {accelerator.reduce(loss.detach(), 'mean'):.6f}")
    if step % args.save_every == 0 or checkpoints.due or job.stopping:  # 7
        with checkpoints.writing(step) as folder:
            accelerator.save_state(folder)
job.finish()  # 8
