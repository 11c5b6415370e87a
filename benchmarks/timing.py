"""Time training commands from outside, all in the same way: by when their lines of progress arrive."""

import contextlib
import os
import pickle
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

ROOT = Path(__file__).parent.parent
LOG_EVERY = 10
PROGRESS = r"(?:step|iter|Train: 0 \[) *(\d+)\S* +(?:loss |\()"  # ours, nanoGPT's and timm's
Command = list[str]


def words(**flags: Any) -> Command:
    return [f"--{name}={value}" for name, value in flags.items()]


def progress(command: Command, cwd: Path = ROOT) -> Iterator[tuple[int, int]]:
    """Run a command. Yield each step that it logs, as it does so, with its process id."""
    env, log = os.environ | {"PYTHONUNBUFFERED": "1", "WANDB_MODE": "disabled"}, []
    with subprocess.Popen(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        for line in process.stdout or []:
            log.append(line)
            if found := re.search(PROGRESS, line):
                yield int(found[1]), process.pid
    if process.returncode:
        sys.exit("".join([*log[-30:], f"Exit status {process.returncode}: {' '.join(command)}"]))


def race(commands: dict[str, Command], rounds: int = 1, steps: int = LOG_EVERY) -> dict[str, list[float]]:
    """Each command's seconds per step, over one stretch of whole steps after another.

    A shared machine's speed drifts by a tenth within seconds. So the commands take turns, a stretch
    each, while the others are suspended. Each round starts them afresh.
    """
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        runners = [stretches(command, steps) for command in commands.values()]
        turns = list(zip(*runners, strict=False))
        for runner in runners:
            list(runner)  # lets it finish
        for name, times in zip(commands, zip(*turns, strict=True), strict=True):
            seconds[name] += times
    return seconds


def stretches(command: Command, steps: int = LOG_EVERY) -> Iterator[float]:
    cwd = Path(command[1]).parent if command[1].endswith("/train.py") else ROOT  # nanoGPT needs its own
    started, family = 0.0, []
    for step, pid in progress(command, cwd):
        seconds = time.perf_counter() - started
        if step == 2 * steps:  # compiling and allocating are over
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            family = [process for process in family if process.name() not in ("nsenter", "sh")]
        elif family:
            send(family, signal.SIGSTOP)
            try:
                yield seconds / steps
            finally:
                send(family, signal.SIGCONT)
        started = time.perf_counter()


def send(family: list[psutil.Process], number: int) -> None:
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def report(seconds: dict[str, list[float]], name: str, baseline: str) -> None:
    ratios = [theirs / ours for ours, theirs in zip(seconds[name], seconds[baseline], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    ours, theirs = (1000 * statistics.median(seconds[key]) for key in (name, baseline))
    print(
        f"{name} ({ours:.1f} ms per step) against {baseline} ({theirs:.1f} ms): {median:.3f}x the speed, "
        f"quartiles {low:.2f} and {high:.2f} of {len(ratios)} turns",
        flush=True,
    )


@dataclass
class Recipe:
    """One model, batch and corpus, as a command for each contender."""

    folder: Path  # for the tokens and the runs
    layers: int
    heads: int
    width: int
    seq_len: int
    vocab_size: int
    batch_size: int
    steps: int
    device: str = "cpu"
    accumulation: int = 1
    compile: bool = False

    def __post_init__(self) -> None:
        tokens = np.random.default_rng(0).integers(self.vocab_size, size=2**21, dtype=np.uint16)
        tokens.tofile(self.folder / "train.bin")
        tokens[: 2**14].tofile(self.folder / "val.bin")
        (self.folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": self.vocab_size}))  # for nanoGPT

    def shared(self) -> Command:
        names = ("layers", "heads", "width", "seq_len", "vocab_size", "batch_size", "compile")
        return words(**{name: getattr(self, name) for name in names}, data=self.folder, max_steps=self.steps)

    def ours(self, script: str, strategy: str = "ddp", ranks: int = 1) -> Command:
        flags = words(strategy=strategy, devices=ranks, accelerator=self.device, bias=False, lr=1e-3)
        flags += words(global_batch_size=self.batch_size * ranks * self.accumulation, log_every=LOG_EVERY)
        flags += words(eval_every=0, eval_samples=1, checkpoint_every=0, out_dir=self.folder / "runs")
        return [sys.executable, script, *self.shared(), *flags]

    def bare(self, strategy: str = "none", ranks: int = 1) -> Command:
        launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", "-m"] * (ranks > 1)
        if strategy == "horovod":
            launcher = ["horovod.runner.launch", "--gloo", "-np", str(ranks), sys.executable, "-m"]
        flags = words(strategy=strategy, device=self.device, accumulation=self.accumulation)
        return [sys.executable, "-m", *launcher, "benchmarks.bare", *self.shared(), *flags]

    def nanogpt(self, checkout: Path) -> Command:
        flags = words(n_layer=self.layers, n_head=self.heads, n_embd=self.width, block_size=self.seq_len)
        flags += words(batch_size=self.batch_size, gradient_accumulation_steps=self.accumulation)
        flags += words(dataset=self.folder, out_dir=self.folder / "out", device=self.device, bias=False)
        flags += words(max_iters=self.steps, log_interval=LOG_EVERY, eval_iters=1, compile=self.compile)
        flags += words(learning_rate=1e-3, warmup_iters=self.steps // 20, lr_decay_iters=self.steps)
        return [sys.executable, str(checkout.resolve() / "train.py"), *flags]
