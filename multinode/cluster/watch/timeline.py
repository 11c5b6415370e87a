"""Where a launch's time goes. Rank 0 keeps it in the run folder, for `multinode status`."""

import contextlib
import itertools
import json
import math
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import psutil

from multinode.cluster import handoff, slurm
from multinode.cluster.watch.diagnosis import WAITING_TO_SAVE
from multinode.files import replacing

INTERVAL = 10  # seconds between two writes
KINDS = {"saving": "saving", WAITING_TO_SAVE: "saving", "finishing": "saving", "validating": "validation"}


def launches(run: Path) -> list[dict[str, Any]]:
    """Oldest first."""
    found = []
    for path in run.glob("launches/*.json"):
        with contextlib.suppress(OSError, ValueError):
            found.append(json.loads(path.read_text()))
    return sorted(found, key=lambda launch: launch["started"])


class Timeline:
    """A phase counts once it is over, so a hang never counts as training."""

    def __init__(self) -> None:
        self.kind, self.since = "start-up", psutil.Process().create_time()
        self.seconds = dict.fromkeys(["training", "start-up", "saving", "validation"], 0.0)
        self.steps = deque[float](maxlen=10)  # the training time so far, at the start of each recent step
        self.save_seconds: float | None = None  # until the last checkpoint was whole
        self.pause_seconds: float | None = None  # for how long training waited for it
        self.earlier_pauses = 0.0  # the time spent on saving, when this step began
        self.earlier_seconds, self.failures = 0.0, 0  # of the run's earlier launches
        self.facts: dict[str, Any] = {"started": self.since, "job": slurm.job_id(), "ended": None}
        self.facts |= {"requeues": slurm.restarted(), "from_step": None, "step": 0, "last": None}
        self.path: Path | None = None
        self.over, self.lock = threading.Event(), threading.Lock()

    def keep_in(self, run: Path) -> None:
        """From now on, write it to the run folder."""
        earlier = launches(run)
        before, agent = (earlier or [{}])[-1], handoff.torchrun_agent()
        same_agent = bool(agent) and before.get("agent") == agent  # which may not have counted the restart
        self.facts |= {"agent": agent, "restart": max(handoff.count(), same_agent)}
        self.save_seconds, self.pause_seconds = before.get("save_seconds"), before.get("pause_seconds")
        self.log_restart(run, before)
        self.earlier_seconds = sum(sum(launch["seconds"].values()) for launch in earlier)
        self.failures = len(handoff.logged(run))
        self.path = run / "launches" / f"{self.facts['started']:.0f}_{os.getpid()}.json"
        threading.Thread(target=self.keep, name="timeline", daemon=True).start()

    def log_restart(self, run: Path, before: dict[str, Any]) -> None:
        """Log a restart by Slurm or torchrun. Our own supervisors log theirs."""
        by_torchrun = self.facts["agent"] and self.facts["restart"]
        by_slurm = slurm.restarted() and not self.facts["restart"] and before.get("job") == slurm.job_id()
        known = not before or any(entry["time"] >= before["until"] for entry in handoff.logged(run))
        if (by_torchrun or by_slurm) and not known:
            cause, action = before["ended"] or "rank 0 was lost", "by torchrun" if by_torchrun else "requeued"
            handoff.log(run, job=slurm.job_id(), cause=cause, hosts=[], step=before["step"], action=action)

    def mark(self, phase: str) -> None:
        now = time.time()
        self.seconds[self.kind] += now - self.since
        self.since = now
        if phase in KINDS:
            self.kind = KINDS[phase]
        elif self.kind != "validation" or phase == "training":  # a validation loads data too
            self.kind = "start-up" if self.facts["from_step"] is None else "training"

    def begin_step(self, step: int, last: float) -> None:
        self.mark("training")
        if self.facts["from_step"] is None:
            self.facts["from_step"] = step - 1
        else:
            self.steps.append(self.seconds["training"])
        self.kind = "training"
        if pause := self.seconds["saving"] - self.earlier_pauses:
            self.pause_seconds, self.earlier_pauses = pause, self.seconds["saving"]
        self.facts["step"], self.facts["last"] = step, last if math.isfinite(last) else None

    def note_resumed(self, step: int) -> None:
        self.facts["resumed"] = step
        self.write()

    def note_save(self, seconds: float) -> None:
        self.save_seconds = seconds

    @property
    def longest_step(self) -> float:
        """Of the recent ones, without the first, which may compile."""
        return max((end - start for start, end in itertools.pairwise(self.steps)), default=0)

    @property
    def seconds_between_failures(self) -> float:
        """The mean over the whole run so far."""
        seconds = self.earlier_seconds + time.time() - self.facts["started"]
        return seconds / self.failures if self.failures else math.inf

    def keep(self) -> None:
        while not self.over.is_set():
            self.write()
            self.over.wait(INTERVAL)

    def end(self, cause: str) -> None:
        self.over.set()
        self.facts["ended"] = cause
        self.write()

    def write(self) -> None:
        if not self.path:
            return
        with self.lock, contextlib.suppress(OSError):  # a full disk is for the checkpoints to report
            now: dict[str, Any] = {"until": self.since, "written": time.time()}
            now |= {"save_seconds": self.save_seconds, "pause_seconds": self.pause_seconds}
            self.path.parent.mkdir(exist_ok=True)
            with replacing(self.path) as partial:
                partial.write_text(json.dumps(self.facts | now | {"seconds": dict(self.seconds)}))
