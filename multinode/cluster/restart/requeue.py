"""Put a job back in the queue, but not for ever."""

from typing import Any

from multinode.cluster import slurm
from multinode.errors import JobError

MOST_STALLS = 3


def requeue() -> str | None:
    """Put this job back in the queue. Returns the reason if that cannot be done."""
    if not slurm.in_batch_job():
        return "only a batch job can be requeued"
    try:
        slurm.scontrol("requeue", slurm.this_job())
    except JobError as error:
        return str(error)
    return None


def count_stalls(launches: list[dict[str, Any]], step: int) -> int:
    """How many requeues in a row have got no further than `step`, by the run's earlier launches."""
    stalls, reached = 0, step
    for launch in reversed(launches if slurm.in_batch_job() else []):
        if launch.get("resumed") is None:  # it ended before it had found its checkpoint
            continue
        # One step is no progress: a job that is signalled while it starts still trains that many.
        if launch["job"] != slurm.job_id() or reached > launch["resumed"] + 1:
            break
        stalls, reached = slurm.restarted() - launch["requeues"], launch["resumed"]
    if stalls >= MOST_STALLS:
        raise JobError(
            f"job {slurm.job_id()} was restarted {stalls} times in a row with no progress, and gives up at "
            f"step {step}. Its time limit must exceed its start-up plus the warning that --signal asks for."
        )
    return stalls
