"""Wall time to nanoGPT's loss on Tiny Shakespeare: python -m benchmarks.time_to_loss tinyshakespeare.txt

A time is that of the whole command, with its imports, validation and checkpoint. The presets were tuned on
seed 0. nanoGPT runs the CPU recipe of its README, whose seed is fixed.
"""

import argparse
import pickle
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import ROOT, Command, words
from multinode.metrics.history import History


def main(text: Path, nanogpt: Path | None, seeds: list[int], folder: Path) -> None:
    if nanogpt:
        seconds, log = timed(nanogpt_command(text, folder), nanogpt)
        loss = re.findall(r"val loss ([\d.]+)", log)[-1]
        print(f"nanoGPT: {seconds:.1f} s, validation loss {loss} on 20 random batches", flush=True)
    for seed in seeds:
        for optimizer in ("muon", "adamw"):  # in turns, since a shared machine's speed drifts
            name, preset = f"{optimizer}_{seed}", ROOT / f"configs/runs/shakespeare_{optimizer}.yaml"
            flags = words(config=preset, data=text.resolve(), seed=seed, run_name=name, out_dir=folder)
            seconds, _ = timed(
                [sys.executable, "vanilla.py", *flags, "--accelerator=cpu", "--wandb=disabled"]
            )
            loss = list(History(folder / name).rows())[-1]["val_loss"]
            print(f"{optimizer}, seed {seed}: {seconds:.1f} s, validation loss {loss:.3f}", flush=True)


def timed(command: Command, cwd: Path = ROOT) -> tuple[float, str]:
    started = time.perf_counter()
    log = subprocess.check_output(command, cwd=cwd, text=True)
    return time.perf_counter() - started, log


def nanogpt_command(text: Path, folder: Path) -> Command:
    """It reads characters as numbers. The last tenth is for validation, as it is for us."""
    characters, tokens = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    train, val = np.split(tokens.astype(np.uint16), [int(0.9 * len(tokens))])
    train.tofile(folder / "train.bin")
    val.tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(characters)}))
    flags = words(n_layer=4, n_head=4, n_embd=128, block_size=64, batch_size=12, dropout=0.0)
    flags += words(max_iters=2000, lr_decay_iters=2000, eval_iters=20, device="cpu", compile=False)
    flags += words(dataset=folder, out_dir=folder / "nanogpt")
    return [sys.executable, "train.py", "config/train_shakespeare_char.py", *flags]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--nanogpt", type=Path, help="a checkout of it; without one, it is left out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    with tempfile.TemporaryDirectory() as scratch:
        main(**vars(parser.parse_args()), folder=Path(scratch))
