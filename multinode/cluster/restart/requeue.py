"""Put a job back in the queue, and give up once repeated requeues bring no progress."""

from pathlib import Path

from multinode.cluster import records, slurm
from multinode.cluster.restart import policy
from multinode.errors import InputError, JobError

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


def count(home: Path, saved: float, cause: str, least: float = 0, limit: int = MOST_STALLS) -> None:
    """Log a requeue in the job's history, and give up if several in a row brought no new checkpoint.

    `saved` is the step or the time of the newest checkpoint. It counts as progress if it has grown by more
    than `least`.
    """
    history, requeues = records.history(home), slurm.restarted()
    if not requeues or any(entry["requeues"] == requeues for entry in history):
        return
    entry = {"cause": cause, "hosts": [], "action": "requeued", "from_step": saved}
    entry["progress"] = not history or saved - history[-1]["from_step"] > least
    records.log(home, **entry, starter=records.starter(), requeues=requeues)
    if policy.fruitless([*history, entry]) > limit:
        raise InputError(
            f"job {slurm.this_job()} was started again {limit} times in a row with no progress, and gives "
            "up. Its time limit must exceed its start-up, plus the time to its next checkpoint, plus the "
            "warning that --signal asks for."
        )
