"""Progress on the screen: a bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from multinode.cluster.steps import Steps
from multinode.console import say


class Progress:
    def __init__(self, steps: Steps, done: int, length: int) -> None:
        self.length = length
        self.bar = tqdm(
            initial=done, total=length, unit="step", file=sys.stdout, disable=None, dynamic_ncols=True
        )
        if not self.bar.disable:
            steps.on_step(lambda step: self.advance(step - 1))

    def advance(self, step: int) -> None:
        self.bar.update(max(0, step - self.bar.n))

    def write(self, row: Mapping[str, Any]) -> None:
        head = f"step {row['step']}/{self.length}"
        if "loss" not in row:
            say("  ".join([head, *(f"{name} {value:.4f}" for name, value in row.items() if name != "step")]))
            return
        unit = "tokens" if "tokens_per_s" in row else "samples"
        text = f"loss {row['loss']:.4f}  grad_norm {row['grad_norm']:.3f}  lr {row['lr']:.2e}"
        text += f"  {row[f'{unit}_per_s']:,.0f} {unit}/s"
        if "mfu" in row:
            text += f"  MFU {row['mfu']:.1%}"
        if self.bar.disable:
            say(f"{head}  {text}  {row['step_ms']:.0f} ms/step")
        else:
            self.bar.set_postfix_str(text, refresh=False)
            self.advance(row["step"])

    def close(self) -> None:
        self.bar.close()
