"""MFU of the two large presets on one GPU, in bf16 and compiled: python -m benchmarks.gpu

`make gpu` runs it, and puts its output in the report.
The 1.3B model needs about 50 GB of GPU memory, and 16 GB of disk under TMPDIR for its checkpoint.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import Recipe, race, report
from multinode.metrics.meter import peak_flops
from multinode.tasks.gpt import GPTTask

# Layers, heads, width and context as in configs/runs/, and a batch that fits 80 GB.
MODELS = {"124M": (12, 12, 768, 1024, 32), "1.3B": (24, 16, 2048, 2048, 4)}
VOCABULARY = 50304
REHEARSED = (2, 2, 16, 8, 1)  # stands in for each of them on the CPU


def main(models: list[str], rounds: int, nanogpt: Path | None, rehearse: bool, folder: Path) -> None:
    if not torch.cuda.is_available() and not rehearse:
        sys.exit("This benchmark needs a GPU.")
    device, gpu = ("cpu", "no GPU") if rehearse else ("cuda", torch.cuda.get_device_name())
    print(f"{gpu}, torch {torch.__version__}")
    for name in models:
        layers, heads, width, seq_len, batch = REHEARSED if rehearse else MODELS[name]
        recipe = Recipe(folder, layers, heads, width, seq_len, VOCABULARY, batch, 60, device, 4, compile=True)
        ours = f"vanilla.py, {'a stand-in for ' * rehearse}{name}"
        seconds = race({ours: recipe.ours("vanilla.py")}, rounds)
        shutil.rmtree(folder / "runs")

        task = GPTTask(layers=layers, heads=heads, width=width, seq_len=seq_len, vocab_size=VOCABULARY)
        with torch.device("meta"):
            size = sum(weight.numel() for weight in task.build_model().parameters())
        speed = batch * recipe.accumulation * seq_len / statistics.median(seconds[ours])
        mfu = f", MFU {speed * task.flops_per_token(size) / peak:.1%}" if (peak := peak_flops(gpu)) else ""
        print(f"{ours}: {speed:,.0f} tokens/s{mfu}", flush=True)

        others = {"the bare loop": recipe.bare()} | ({"nanoGPT": recipe.nanogpt(nanogpt)} if nanogpt else {})
        for other, command in others.items():  # one after another, since they do not fit the GPU together
            seconds |= race({other: command}, rounds)
            report(seconds, ours, other)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of it, to run beside ours")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), folder=Path(scratch))
