"""The files through which the ranks, their monitors and the restart loop share facts about the job.

The restart loop is configs/restart.sh under Slurm, and restart/loop.py under --devices.
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

import psutil

from multinode.cluster import slurm
from multinode.files import read_log, replacing

FOLDER = "MULTINODE_RESTART_FOLDER"  # the restart loop's folder, which all nodes can see
VERSION = "MULTINODE_RESTART_VERSION"  # the multinode version that the restart loop was written for
COUNT = "MULTINODE_RESTART_COUNT"
RUN = "MULTINODE_RESTART_RUN"  # the run that the ranks were training, and must now resume
LOG = "restarts.jsonl"


def supervised() -> bool:
    return FOLDER in os.environ


def count() -> int:
    """How many times our loop or torchrun has started the ranks of this job again."""
    return int(os.environ.get(COUNT) or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def starter() -> str:
    """An id that distinguishes this job's entries in the restart log from those of earlier jobs."""
    return slurm.this_job() if slurm.in_batch_job() else Path(os.environ.get(FOLDER, "")).name


def read(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_text()) if path and os.path.exists(path) else {}


def update(path: Path | None, **news: Any) -> None:
    """Merge `news` into a JSON file. A write error is ignored, since it costs the job only a restart."""
    if path:
        with contextlib.suppress(OSError), replacing(path) as partial:
            partial.write_text(json.dumps(read(path) | news))


def job_file() -> Path | None:
    return Path(os.environ[FOLDER], "job.json") if supervised() else None


def facts() -> dict[str, Any]:
    """What the ranks have recorded for the restart loop so far, including before earlier restarts."""
    return read(job_file())


def note(**news: Any) -> None:
    update(job_file(), **news)


def note_start(**news: Any) -> None:
    """Like note(), but also tell configs/restart.sh which Slurm job step to signal."""
    note(**news)
    if supervised() and "SLURM_STEP_ID" in os.environ:
        with contextlib.suppress(OSError):
            Path(os.environ[FOLDER], "step").write_text(slurm.this_step())


def report_failure(rank: int, failure: dict[str, Any]) -> None:
    # A script may run another script that calls join(). Keep the inner script's report, which comes first and
    # says more.
    if supervised() and not os.path.exists(path := Path(os.environ[FOLDER], f"failure_{rank}.json")):
        update(path, **failure)


def log(run: Path, **entry: Any) -> None:
    with contextlib.suppress(OSError), (run / LOG).open("a") as file:
        print(json.dumps({"time": round(time.time(), 1), "job": slurm.job_id(), **entry}), file=file)


def logged(run: Path) -> list[dict[str, Any]]:
    return list(read_log(run / LOG))


def history(run: Path) -> list[dict[str, Any]]:
    """The restarts and requeues of this job."""
    return [entry for entry in logged(run) if entry.get("starter") == starter()]


def torchrun_agent() -> str:
    """A name for this node's torchrun, which outlives its ranks. It is empty under other launchers."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    return f"{os.uname().nodename}:{os.getppid()}:{psutil.Process(os.getppid()).create_time():.0f}"
