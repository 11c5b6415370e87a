"""What ranks leave for their supervisor, which starts them again after a failure, and what it tells them.

The supervisor is configs/restart.sh under Slurm, and restart/supervisor.py under --devices.
"""

import contextlib
import json
import os
import signal
import time
from pathlib import Path
from typing import Any

import psutil

from multinode.cluster import slurm
from multinode.files import read_log, replacing

FOLDER = "MULTINODE_RESTART_FOLDER"  # the supervisor's, which all nodes see
COUNT = "MULTINODE_RESTART_COUNT"
RUN = "MULTINODE_RESTART_RUN"  # the run that the ranks were training, and must now resume
LOG = "restarts.jsonl"
MONITOR = "MULTINODE_MONITOR"  # under `multinode run`: its pid, and what the variables were before it
JOINED = signal.SIGURG  # tells the monitor that the script has called join(); nothing else uses this signal


def supervised() -> bool:
    return FOLDER in os.environ


def count() -> int:
    """How many times a supervisor or torchrun has started the ranks of this job again."""
    return int(os.environ.get(COUNT) or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def take_over() -> None:
    """A script that calls join() holds its own roll call and watches itself, as if it had no monitor."""
    monitor = json.loads(os.environ.pop(MONITOR, "{}"))
    if not monitor or monitor["pid"] not in [parent.pid for parent in psutil.Process().parents()]:
        return
    for name, value in monitor["before"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    os.kill(monitor["pid"], JOINED)


def write_for_supervisor(name: str = "job", **news: Any) -> None:
    """Add facts to one of the supervisor's files. If that fails, the job only goes without a restart."""
    if supervised():
        path = Path(os.environ[FOLDER]) / f"{name}.json"
        with contextlib.suppress(OSError), replacing(path) as partial:
            partial.write_text(json.dumps(read(path) | news))


def name_step() -> None:
    """Tell configs/restart.sh which step of the job to signal."""
    if supervised() and "SLURM_STEP_ID" in os.environ:
        with contextlib.suppress(OSError):
            Path(os.environ[FOLDER], "step").write_text(f"{slurm.this_job()}.{os.environ['SLURM_STEP_ID']}")


def facts() -> dict[str, Any]:
    """What the ranks have told this supervisor so far, also before a restart."""
    return read(Path(os.environ[FOLDER]) / "job.json") if supervised() else {}


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def log(run: Path, **entry: Any) -> None:
    with contextlib.suppress(OSError), (run / LOG).open("a") as file:
        print(json.dumps({"time": round(time.time(), 1), **entry}), file=file)


def logged(run: Path) -> list[dict[str, Any]]:
    return list(read_log(run / LOG))


def torchrun_agent() -> str:
    """A name for this node's torchrun, which outlives its ranks. It is empty under other launchers."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    return f"{os.uname().nodename}:{os.getppid()}:{psutil.Process(os.getppid()).create_time():.0f}"
