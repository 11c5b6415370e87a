"""Rank 0's clock: when a checkpoint is due, and when the job must stop to save before its time limit."""

import contextlib
import math
import threading
import time

from multinode.cluster import slurm
from multinode.cluster.watch.timeline import Timeline
from multinode.errors import JobError

MARGIN = 20  # seconds for the requeue itself, and for a save that is slower than the last


class Clock:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.interval: float | None = None  # seconds between saves, if the job has checkpoints
        self.saved, self.end = time.monotonic(), math.inf  # when the last save began; the time limit
        if slurm.job_id():
            threading.Thread(target=self.ask_slurm, name="time limit", daemon=True).start()

    def save_every(self, minutes: float) -> None:
        """With 0, it asks only for the one save that it needs to time."""
        self.interval, self.saved = 60 * minutes or math.inf, time.monotonic()

    def begin_save(self) -> None:
        self.saved = time.monotonic()

    def ask_slurm(self) -> None:
        """Again and again, since the limit can be changed while the job runs."""
        while True:
            left = 300.0
            # If scontrol fails, sbatch's --signal still warns us.
            with contextlib.suppress(JobError, KeyError):
                left = slurm.seconds_left()
                self.end = time.monotonic() + left
            time.sleep(min(300, max(10, left / 4)))

    def read(self) -> tuple[bool, bool]:
        """Whether the job must stop after this step, and whether it should save."""
        if self.interval is None:  # with no checkpoints, a requeue could only start the job from nothing
            return False, False
        now, save = time.monotonic(), self.timeline.save_seconds
        # This step and the next may both run, and the last save may have to wait for the one before it.
        late = self.end - now < 2 * self.timeline.longest_step + 2 * (save or 0) + MARGIN
        # To know how early it must stop, a job needs to know how long a save takes. If it has not saved by
        # half its time limit, it saves once to find out.
        unmeasured = save is None and now - self.saved > max(60, self.end - now)
        return late, unmeasured or now - self.saved >= self.interval
