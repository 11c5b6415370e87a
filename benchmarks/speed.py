"""What the scripts cost on a CPU, against bare loops and nanoGPT: python -m benchmarks.speed"""

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import ROOT, Recipe, race, report

STRATEGIES = ["ddp", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3", "fairscale", "horovod"]
PARTS = ["flags", "scripts", "nanogpt", *STRATEGIES]


def main(parts: list[str], rounds: int, nanogpt: Path | None, folder: Path) -> None:
    recipe = Recipe(folder, layers=4, heads=4, width=128, seq_len=64, vocab_size=65, batch_size=12, steps=200)
    if "flags" in parts:
        for flag in ("--help", "--batchsize=1"):
            print(f"vanilla.py {flag}: {statistics.median(seconds_to_answer(flag) for _ in range(5)):.2f} s")

    if "scripts" in parts:
        commands = {script: recipe.ours(script) for script in ("vanilla.py", "lightning_train.py")}
        seconds = race({"the bare loop": recipe.bare()} | commands, rounds)
        report(seconds, "vanilla.py", "the bare loop")
        report(seconds, "lightning_train.py", "vanilla.py")

    if "nanogpt" in parts and nanogpt:
        for name, form in (("eager", recipe), ("compiled", dataclasses.replace(recipe, compile=True))):
            commands = {f"vanilla.py, {name}": form.ours("vanilla.py"), "nanoGPT": form.nanogpt(nanogpt)}
            report(race(commands, rounds), *commands)

    os.environ["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // 2))  # for either launcher
    recipe.steps = 120
    for strategy in (part for part in parts if part in STRATEGIES):
        commands = {
            strategy: recipe.ours("vanilla.py", strategy, 2),
            "its own loop": recipe.bare(strategy, 2),
        }
        report(race(commands, rounds), *commands)


def seconds_to_answer(flag: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, ROOT / "vanilla.py", flag], capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of it; without one, that part is left out")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), folder=Path(scratch))
