"""A training loop of your own, here a small GAN, with multinode added in the seven numbered lines.

python examples/own_loop.py --devices=2      two processes on this machine; or use torchrun, srun or mpirun
sbatch submit.sh examples/own_loop.py        2 nodes x 4 GPUs, requeued until it is done

Run it again, on any number of ranks, and it goes on from its newest checkpoint.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import multinode  # 1

parser = argparse.ArgumentParser(description="Train a GAN to draw points on a circle.")
parser.add_argument("--folder", default="runs/gan", help="for the checkpoints")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--save_every", type=int, default=500)
parser.add_argument("--log_every", type=int, default=100)
parser.add_argument("--devices", type=int, help="processes to start, if no launcher does")
parser.add_argument("--accelerator", default="auto", choices=["auto", "cpu", "cuda"])
parser.add_argument("--timeout", type=float, default=300, help="seconds until a stuck rank is named")
args = parser.parse_args()

job = multinode.join(devices=args.devices, accelerator=args.accelerator, timeout=args.timeout)  # 2
dist.init_process_group(job.backend)


def mlp(inputs: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs)]
    return nn.Sequential(*layers).to(job.device)


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a step's real points and noise. The step alone decides the whole batch."""
    values = torch.randn(240, 10, generator=torch.Generator().manual_seed(step))
    values = values[job.rank :: job.world_size].to(job.device)
    return nn.functional.normalize(values[:, :2]), values[:, 2:]


torch.manual_seed(0)
G, D = DistributedDataParallel(mlp(8, 2)), DistributedDataParallel(mlp(2, 1))
ema = AveragedModel(G.module, multi_avg_fn=get_ema_multi_avg_fn(0.99))
opt_g = torch.optim.Adam(G.parameters(), lr=1e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), lr=2e-3, betas=(0.5, 0.999))
scheduler = torch.optim.lr_scheduler.ExponentialLR(opt_g, gamma=0.999)

state = {"G": G, "D": D, "ema": ema, "opt_g": opt_g, "opt_d": opt_d, "scheduler": scheduler}  # 3
checkpoints = multinode.Checkpoints(job, args.folder)  # 4
for step in job.steps(checkpoints.restore(state), args.steps):  # 5
    real, noise = batch(step)
    fake = G(noise)

    on_real, on_fake = D(torch.cat([real, fake.detach()])).chunk(2)
    loss_d = softplus(-on_real).mean() + softplus(on_fake).mean()
    opt_d.zero_grad()
    loss_d.backward()
    opt_d.step()

    loss_g = softplus(-D.module(fake)).mean()  # bypasses DDP, since this pass does not train D
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    scheduler.step()
    ema.update_parameters(G.module)

    if step % args.log_every == 0:
        means = torch.stack([loss_d, loss_g, ema(noise).norm(dim=1).mean()]).detach() / job.world_size
        dist.all_reduce(means)
        job.say(f"step {step}  loss_d {means[0]:.6f}  loss_g {means[1]:.6f}  radius {means[2]:.6f}")
    if step % args.save_every == 0 or checkpoints.due or job.stopping:  # 6
        checkpoints.save(step, state)
job.finish()  # 7
