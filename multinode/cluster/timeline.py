"""Where a launch's time goes. Rank 0 keeps it in the run folder, for `multinode status`."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from multinode.cluster import restarts, slurm
from multinode.files import replacing

if TYPE_CHECKING:
    from multinode.cluster.job import Job

INTERVAL = 10  # seconds between two writes
KINDS = {"saving": "saving", "finishing": "saving", "validating": "validation"}


def launches(run: Path) -> list[dict[str, Any]]:
    """Oldest first."""
    found = []
    for path in run.glob("launches/*.json"):
        with contextlib.suppress(OSError, ValueError):
            found.append(json.loads(path.read_text()))
    return sorted(found, key=lambda launch: launch["started"])


class Timeline:
    """A listener of the job's marks. A phase counts once it is over, so a hang never counts as training."""

    def __init__(self, job: "Job", run: Path) -> None:
        self.job, self.run, self.since = job, run, psutil.Process().create_time()
        self.kind = "start-up"
        self.steps = deque[float](maxlen=10)  # the training time so far, at the start of each recent step
        self.seconds = dict.fromkeys(["training", "start-up", "saving", "validation"], 0.0)
        before, agent = (launches(run) or [{}])[-1], restarts.torchrun_agent()
        same_agent = bool(agent) and before.get("agent") == agent  # which may not have counted the restart
        self.facts: dict[str, Any] = {
            "started": self.since,
            "job": slurm.job_id(),
            "agent": agent,
            "restart": max(restarts.count(), same_agent),
            "from_step": None,
            "step": 0,
            "ended": None,
            "save_seconds": before.get("save_seconds"),
        }
        self.log_restart(before)
        self.over, self.lock = threading.Event(), threading.Lock()
        job.listeners.append(self)
        job.watchdog.on_failure = self.end
        job.services.callback(
            lambda: self.end({"stop": "a signal", "requeue": "the time limit"}.get(job.signal or "", "done"))
        )
        threading.Thread(target=self.keep, name="timeline", daemon=True).start()

    def log_restart(self, before: dict[str, Any]) -> None:
        """Log a restart by Slurm or torchrun. recovery.py logs the restarts that it decides."""
        by_torchrun = self.facts["agent"] and self.facts["restart"]
        by_slurm = slurm.restarted() and not self.facts["restart"] and before.get("job") == slurm.job_id()
        known = not before or any(entry["time"] >= before["until"] for entry in restarts.logged(self.run))
        if (by_torchrun or by_slurm) and not known:
            cause, action = before["ended"] or "rank 0 was lost", "by torchrun" if by_torchrun else "requeued"
            restarts.log(
                self.run, job=slurm.job_id(), cause=cause, hosts=[], step=before["step"], action=action
            )

    def __call__(self, phase: str, step: int) -> None:
        now = time.time()
        self.seconds[self.kind] += now - self.since
        if phase == "training" and self.job.step > self.facts["step"]:
            if self.facts["from_step"] is None:
                self.facts["from_step"] = step - 1
            else:
                self.steps.append(self.seconds["training"])
            self.facts["step"] = step
        self.since = now
        if phase in KINDS:
            self.kind = KINDS[phase]
        elif self.kind != "validation" or phase == "training":  # a validation loads data too
            self.kind = "start-up" if self.facts["from_step"] is None else "training"

    @property
    def longest_step(self) -> float:
        """Of the recent ones, without the first, which may compile."""
        return max((end - start for start, end in itertools.pairwise(self.steps)), default=0)

    def keep(self) -> None:
        while not self.over.is_set():
            self.write()
            self.over.wait(INTERVAL)

    def end(self, cause: str) -> None:
        if self.job.finished:
            self("finishing", self.job.step)
        self.over.set()
        self.facts["ended"] = cause
        self.write()

    def write(self) -> None:
        path = self.run / "launches" / f"{self.facts['started']:.0f}_{os.getpid()}.json"
        last = self.job.last if self.job.last < float("inf") else None
        with self.lock, contextlib.suppress(OSError):  # a full disk is for the checkpoints to report
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as partial:
                now = {
                    "last": last,
                    "until": self.since,
                    "written": time.time(),
                    "seconds": dict(self.seconds),
                }
                partial.write_text(json.dumps(self.facts | now))
