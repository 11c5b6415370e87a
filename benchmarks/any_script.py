"""What `multinode run` adds to a script's start and to its steps: python -m benchmarks.any_script"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import LOG_EVERY, race, report

TRAINING = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(128, 1024)
for step in range(1, 1001):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % {LOG_EVERY} == 0:
        print(f"step {{step}} loss {{loss.item()}}")
"""
LAUNCHERS = {
    "multinode run": [sys.executable, "-m", "multinode", "run", "--devices=1"],
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"],
}


def seconds_to_start(launcher: list[str], script: Path) -> float:
    began = time.time()
    return float(subprocess.check_output([*launcher, script], cwd=script.parent).split()[0]) - began


def main(folder: Path) -> None:
    (folder / "first.py").write_text("import time; print(f'{time.time()} ', end='')")
    two_ranks = [*LAUNCHERS["multinode run"], "--devices=2"]
    for name, launcher in {"python": [sys.executable], **LAUNCHERS, "with two ranks": two_ranks}.items():
        seconds = statistics.median(seconds_to_start(launcher, folder / "first.py") for _ in range(5))
        print(f"{name}: the script's first line runs after {seconds:.2f} s")

    (folder / "train.py").write_text(TRAINING)
    steps = race({name: [*launcher, str(folder / "train.py")] for name, launcher in LAUNCHERS.items()}, 2)
    report(steps, "multinode run", "torchrun")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
