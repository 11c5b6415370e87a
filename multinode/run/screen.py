"""Progress on the screen: a bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

tqdm.monitor_interval = 0  # no thread of its own


def say(text: str) -> None:
    tqdm.write(text)
    sys.stdout.flush()


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)


class Progress:
    def __init__(self, done: int, length: int) -> None:
        self.length = length
        self.bar = tqdm(
            initial=done, total=length, unit="step", file=sys.stdout, disable=None, dynamic_ncols=True
        )

    def show(self, row: dict[str, Any]) -> None:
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
