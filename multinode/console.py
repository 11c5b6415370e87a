"""Printing: lines that leave a progress bar whole, failures, and tables."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

tqdm.monitor_interval = 0  # tqdm would start a thread of its own


def say(text: str) -> None:
    tqdm.write(text, nolock=True)  # its lock would fix multiprocessing's start method
    sys.stdout.flush()


def complain(message: str) -> None:
    """Print a failure or a notice about the job to stderr, with "multinode:" in front."""
    sys.stdout.flush()
    print(f"multinode: {message}", file=sys.__stderr__, flush=True)  # torch's excepthook replaces sys.stderr


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(entry)) for entry in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, map(str, row), widths)).rstrip() for row in rows)
