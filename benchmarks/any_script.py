"""What `multinode run` adds to a script's start and to its steps: python -m benchmarks.any_script"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The cost is too small to show in a step's time, so this script measures each part: the CPU time of the
# probe's thread and of our processes while it sleeps, and the hook that counts a step.
IDLE = """
import sys, time, timeit, psutil
count_step = sys.modules["multinode_probe"].probe.count_step
import torch.distributed as dist
dist.init_process_group("gloo")
family = [psutil.Process(), *psutil.Process().parents()[:2]]
before = [sum(process.cpu_times()[:2]) for process in family]
for _ in range(200):
    dist.barrier()
    time.sleep(0.1)
own, *ours = [(sum(process.cpu_times()[:2]) - seconds) / 20 for process, seconds in zip(family, before)]
print(f"Of one core, the script's process takes {own:.2%}, its barriers included, and ours {sum(ours):.2%}.")
print(f"Counting a step takes {timeit.timeit(count_step, number=10**6):.2f} microseconds.")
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

    (folder / "idle.py").write_text(IDLE)
    subprocess.run([*LAUNCHERS["multinode run"], "idle.py"], cwd=folder, check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
