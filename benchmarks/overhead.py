"""The time that our loop adds to a step, with a model that does nothing: python -m benchmarks.overhead

On a GPU the host spends this time, and it is what starves a small model. Here no matrix product hides it.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.timing import LOG_EVERY, ROOT, words
from multinode import Task

STEPS = 1000
# Weight tensors, batch size, loader workers and ranks. nanoGPT's 124M model has 75 tensors.
CASES = [(1, 1, 0, 1), (1, 12, 0, 1), (75, 1, 0, 1), (1, 12, 1, 1), (1, 12, 1, 2)]


class Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Idle(Task):
    tensors: int = 1

    def build_model(self) -> nn.Module:
        return nn.Sequential(*(Scale() for _ in range(self.tensors)))

    def datasets(self) -> tuple[Any, Any]:
        return list(torch.ones(1000)), list(torch.ones(1))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return model(batch).mean()


def bare(tensors: int, batch_size: int, workers: int, ranks: int, device: str) -> float:
    """The milliseconds of a step in the loop of a tutorial, which clips and logs as ours does."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), tensors, batch_size, workers, ranks, device
        torch.multiprocessing.spawn(bare_rank, arguments, ranks)
        return float(Path(folder, "ms").read_text())


def bare_rank(
    rank: int, folder: Path, tensors: int, size: int, workers: int, ranks: int, device: str
) -> None:
    torch.multiprocessing.set_start_method("fork", force=True)  # for the workers, as in a plain script
    task = Idle(tensors=tensors)
    model = task.build_model().to(device)
    if ranks > 1:
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    sampler = RandomSampler(samples := task.datasets()[0], num_samples=STEPS * size)
    options: dict[str, Any] = {"num_workers": workers, "pin_memory": device == "cuda"}
    times = []
    for step, batch in enumerate(DataLoader(samples, size, sampler=sampler, **options), 1):
        loss = task.loss(model, batch.to(device, non_blocking=True))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % LOG_EVERY == 0:
            loss.item()
            times.append(time.perf_counter())
    if rank == 0:
        seconds = statistics.median(b - a for a, b in itertools.pairwise(times)) / LOG_EVERY
        (folder / "ms").write_text(str(1000 * seconds))


def ours(script: str, tensors: int, batch_size: int, workers: int, ranks: int, device: str) -> float:
    """The same of a script, by its own metrics."""
    with tempfile.TemporaryDirectory() as folder:
        flags = words(task=__file__, tensors=tensors, accelerator=device, devices=ranks, precision="fp32")
        flags += words(batch_size=batch_size, max_steps=STEPS, lr=1e-6, log_every=LOG_EVERY, eval_every=0)
        flags += words(workers=workers, out_dir=folder, run_name="idle", wandb="disabled")
        subprocess.run([sys.executable, script, *flags], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        rows = map(json.loads, Path(folder, "idle", "metrics.jsonl").read_text().splitlines())
        return statistics.median(row["step_ms"] for row in rows if "step_ms" in row)


def main(scripts: list[str], rehearse: bool, rounds: int) -> None:
    device = "cuda" if torch.cuda.is_available() and not rehearse else "cpu"
    cases = CASES if device == "cpu" else [(tensors, size, 4, 1) for tensors, size, *_ in CASES[:3]]
    for script, (tensors, batch_size, workers, ranks) in itertools.product(scripts, cases):
        case = tensors, batch_size, workers, ranks, device
        pairs = [(ours(script, *case), bare(*case)) for _ in range(rounds)]
        step, least = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{script} on {device}, {tensors} weight tensors, batch {batch_size}, {workers} workers, "
            f"{ranks} ranks: {step:.3f} ms per step against {least:.3f} ms in the bare loop, "
            f"so {step - least:.3f} ms are ours",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", default=["vanilla.py", "lightning_train.py"])
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, even if there is a GPU")
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
