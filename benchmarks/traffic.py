"""Bytes between two test nodes of two ranks, from the interface's counters: python -m benchmarks.traffic

It starts tests/minicluster, so it needs root and Slurm's packages.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import ROOT, progress, words
from multinode.tasks.gpt.model import GPT

MINICLUSTER = str(ROOT / "tests/minicluster")
CASES = ["ddp", "horovod", "fairscale", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3"]
CASES += ["deepspeed_stage_3 --hybrid_shard", "fsdp", "fsdp --hybrid_shard"]
ACCUMULATION, FIRST, LAST = 3, 5, 35


def main(folder: Path) -> None:
    size = sum(weight.nbytes for weight in GPT(256, 16, 4, 4, 256, 0.0, True).parameters())
    flags = words(layers=4, width=256, seq_len=16, batch_size=1, global_batch_size=4 * ACCUMULATION)
    flags += words(
        max_steps=LAST + 5, log_every=5, eval_samples=1, accelerator="cpu", out_dir=folder / "runs"
    )
    srun = [MINICLUSTER, "exec", "srun", "--nodes=2", "--ntasks-per-node=2", sys.executable, "vanilla.py"]
    print(
        f"Both directions, a step of {ACCUMULATION} passes, in sizes of the fp32 model ({size / 1e6:.1f} MB):"
    )
    for case in CASES:
        counts = {step: counted(folder) for step, _ in progress([*srun, *flags, "--strategy", *case.split()])}
        print(f"{case:34}{(counts[LAST] - counts[FIRST]) / (LAST - FIRST) / size:.2f}", flush=True)


def counted(folder: Path) -> int:
    slurmd = int((folder / "slurm/gcn1/pid").read_text())
    fields = Path(f"/proc/{slurmd}/net/dev").read_text().partition("eno1np0:")[2].split()
    return int(fields[0]) + int(fields[8])  # received and sent


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(MINICLUSTER_DIR=f"{scratch}/slurm", OMP_NUM_THREADS="1")
        subprocess.run([MINICLUSTER, "up", "2"], check=True)
        try:
            main(Path(scratch))
        finally:
            subprocess.run([MINICLUSTER, "down"], check=True)
