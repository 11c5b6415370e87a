"""Two nodes of tests/support/minicluster, for the benchmarks. It needs root and Slurm's packages."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.timing import ROOT

MINICLUSTER = str(ROOT / "tests/support/minicluster")


@contextmanager
def two_nodes() -> Iterator[Path]:
    """Yields a scratch folder."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(MINICLUSTER_DIR=f"{scratch}/slurm", OMP_NUM_THREADS="1", WANDB_MODE="disabled")
        subprocess.run([MINICLUSTER, "up", "2"], check=True)
        try:
            yield Path(scratch)
        finally:
            subprocess.run([MINICLUSTER, "down"], check=True)


def on(node: str, *command: object) -> str:
    return subprocess.check_output([MINICLUSTER, "on", node, *map(str, command)], text=True)


def slurmd(node: str) -> int:
    return int(Path(os.environ["MINICLUSTER_DIR"], node, "pid").read_text())


def bytes_moved() -> int:
    """Received and sent by the first node so far."""
    fields = Path(f"/proc/{slurmd('gcn1')}/net/dev").read_text().partition("eno1np0:")[2].split()
    return int(fields[0]) + int(fields[8])


def limit_link(bytes_per_second: float) -> None:
    """In each direction."""
    for node in ("gcn1", "gcn2"):
        queue = ["tbf", "rate", f"{8 * bytes_per_second:.0f}bit", "burst", "256kb", "latency", "400ms"]
        on(node, "tc", "qdisc", "replace", "dev", "eno1np0", "root", *queue)
