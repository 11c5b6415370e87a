"""A resumed job reads its data again to find its place. Meanwhile it cannot train or save."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from multinode.cluster import signals
from multinode.cluster.job import Job
from multinode.errors import JobError

AFTER_SIGNAL = 10  # seconds in which a short replay may still end; Slurm kills 30 seconds after TERM


class Replay:
    """For Epochs, Lightning and streams. All ranks make each call together, and get the same outcome."""

    def __init__(self, job: Job, count: int, seconds_left: Callable[[], float]) -> None:
        """This rank has `count` batches to read. `seconds_left` tells the time until the job's limit."""
        self.job, self.count, self.most = job, count, max(job.gather(count))
        self.seconds_left = seconds_left

    def read(self, batches: Iterator[Any], seconds: float | None = None) -> bool:
        """Read this rank's batches, and return whether all ranks finished.

        A caller that has a fallback passes the `seconds` that reading may take, which are capped at half of
        the job's remaining time. Without a fallback, a signal ends the job.
        """
        job = self.job
        can_give_up = all(job.gather(seconds is not None))
        limit = min(seconds or 0, self.seconds_left() / 2) if can_give_up else math.inf
        if self.most:
            advice = (
                "" if can_give_up else " Data with state_dict() and load_state_dict() would go on at once."
            )
            job.say(f"Reading {self.most:,} batches again, to find the place in the data.{advice}")
        if all(job.gather(self.read_own(batches, limit))):
            return True
        if can_give_up:
            return False
        raise self.interrupted()

    def read_own(self, batches: Iterator[Any], seconds: float) -> bool:
        began, signalled = time.monotonic(), math.inf
        for number in range(self.count):
            now = time.monotonic()
            if signals.reason():
                signalled = min(signalled, now)
            # Once a tenth of the time has gone, a replay that is too slow gives up, and wastes no more.
            if now - began > seconds * max(0.1, number / self.count) or now - signalled >= AFTER_SIGNAL:
                return False
            self.job.mark("loading data", slow=True)  # report progress, so the watchdog allows a long replay
            next(batches, None)
        return True

    def interrupted(self) -> JobError:
        return JobError(
            f"a signal came while {self.most:,} batches were being read again to find the place in the data, "
            "so this job has trained nothing. If that was the time limit, resume with a longer one. Data "
            "that has state_dict() and load_state_dict() need not be read again."
        )
