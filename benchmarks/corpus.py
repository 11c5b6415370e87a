"""Start-up time and private memory, with 1 GB of tokens and with 10: python -m benchmarks.corpus

It writes the files, so it needs 11 GB under TMPDIR.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import progress, words

ROUNDS, STEPS = 3, 100


def main(folder: Path) -> None:
    block = np.random.default_rng(0).integers(256, size=50_000_000, dtype=np.uint16)
    results: dict[int, list[tuple[float, float]]] = {1: [], 10: []}
    for gigabytes in results:
        (folder / str(gigabytes)).mkdir()
        block.tofile(folder / f"{gigabytes}/val.bin")
        with (folder / f"{gigabytes}/train.bin").open("wb") as file:
            file.writelines([block.data] * 10 * gigabytes)
    os.sync()
    for _ in range(ROUNDS):
        for gigabytes, found in results.items():
            found.append(measure(folder / str(gigabytes)))
    for gigabytes, found in results.items():
        seconds, megabytes = map(statistics.median, zip(*found, strict=True))
        print(
            f"{gigabytes} GB: {seconds:.1f} s to the first step, {megabytes:.0f} MB private at step {STEPS}"
        )


def measure(data: Path) -> tuple[float, float]:
    flags = words(data=data, vocab_size=256, layers=1, seq_len=64, max_steps=STEPS + 20, log_every=1)
    flags += words(accelerator="cpu", eval_samples=1, out_dir=data / "runs")
    started = time.perf_counter()
    for step, pid in progress([sys.executable, "vanilla.py", *flags]):
        if step == 1:
            seconds = time.perf_counter() - started
        if step == STEPS:
            memory = psutil.Process(pid).memory_info()
    return seconds, (memory.rss - memory.shared) / 1e6  # without the pages of files, which the kernel shares


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
