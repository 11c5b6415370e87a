"""Rank 0's clock: when a checkpoint is due, and when the job must stop to save before its time limit."""

import contextlib
import threading
import time

from multinode.cluster import slurm
from multinode.cluster.timeline import Timeline
from multinode.errors import JobError

MARGIN = 20  # seconds for the requeue itself, and for a save that is slower than the last


class Clock:
    def __init__(self, timeline: Timeline, minutes: float) -> None:
        self.timeline, self.interval = timeline, 60 * minutes or float("inf")
        self.saved, self.end = time.monotonic(), float("inf")  # when the last save began; the time limit
        if slurm.job_id():
            threading.Thread(target=self.ask_slurm, name="time limit", daemon=True).start()

    def ask_slurm(self) -> None:
        """Again and again, since the limit can be changed while the job runs."""
        while True:
            left = 300.0
            with contextlib.suppress(
                JobError, KeyError
            ):  # if scontrol fails, sbatch's --signal still warns us
                left = slurm.seconds_left()
                self.end = time.monotonic() + left
            time.sleep(min(300, max(10, left / 4)))

    def __call__(self) -> tuple[bool, bool]:
        """Whether the job must stop after this step, and whether it should save."""
        now, save = time.monotonic(), self.timeline.facts["save_seconds"]
        # This step and the next may both run, and the last save may have to wait for the one before it.
        late = self.end - now < 2 * self.timeline.longest_step + 2 * (save or 0) + MARGIN
        # Halfway to the time limit, save once to measure how long a save takes.
        unmeasured = save is None and now - self.saved > max(60, self.end - now)
        return late, unmeasured or now - self.saved >= self.interval
