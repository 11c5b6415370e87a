"""How long a resumed job may read its data again. Meanwhile it trains nothing, and holds every signal."""

import math
import time

from multinode.cluster import signals
from multinode.cluster.job import Job
from multinode.errors import JobError

AFTER_SIGNAL = 10  # seconds in which a short replay may still end; Slurm kills 30 seconds after TERM


def half_the_time_left(job: Job) -> float:
    """In seconds, and infinite if the job has no time limit. All ranks call this together."""
    return job.once(lambda: (job.clock.end - time.monotonic()) / 2 if job.clock else math.inf)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.began, self.seconds, self.signalled = time.monotonic(), seconds, math.inf

    def missed(self, share_done: float = 1) -> bool:
        """Once a tenth of the time has gone, a replay that is too slow gives up, and wastes no more."""
        now = time.monotonic()
        if signals.reason():
            self.signalled = min(self.signalled, now)
        too_slow = now - self.began > self.seconds * max(0.1, share_done)
        return too_slow or now - self.signalled >= AFTER_SIGNAL


def interrupted(count: int) -> JobError:
    return JobError(
        f"a signal came while {count:,} batches were being read again to find the place in the data, so "
        "this job has trained nothing. If that was the time limit, resume with a longer one. Data that has "
        "state_dict() and load_state_dict() need not be read again."
    )
