"""How a job ends, and how its work goes on: by a requeue, or by a command that we print."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from multinode.cluster import slurm
from multinode.errors import JobError
from multinode.files import replacing, writing

if TYPE_CHECKING:
    from multinode.cluster.job import Job

MOST_STALLS = 3


def conclude(job: "Job", finished: bool) -> str:
    """Requeue the job if USR1 has cut it short, and say where it stands."""
    where, (step, path) = f"step {job.step}", job.saved or (0, None)
    if path:
        where += f", saved in {path}" if step == job.step else f", not saved. The newest checkpoint is {path}"
    elif job.saved:
        where += ", with no checkpoint"
    if finished:
        return f"Finished at {where}."
    if job.signal == "requeue" and (job.step < job.last or job.late):
        if not (problem := requeue()):
            return f"Requeued at {where}."
        where += f", and not requeued ({problem})"
    if job.resume_command:
        return f"Stopped at {where}.\nTo continue the run: {job.resume_command}"
    return f"Stopped at {where}."


def requeue() -> str | None:
    """Put this job back in the queue. Returns the reason if that cannot be done."""
    if not slurm.in_batch_job():
        return "only a batch job can be requeued"
    try:
        slurm.scontrol("requeue", slurm.this_job())
    except JobError as error:
        return str(error)
    return None


def count_stalls(record: Path, step: int) -> int:
    """Note in a file where this job starts. Returns how many of its restarts in a row have got no further."""
    if not slurm.in_batch_job():
        return 0
    before, stalls = json.loads(record.read_text()) if record.exists() else {}, 0
    # One step is no progress: a job that is signalled while it starts still trains that many.
    if before.get("job") == slurm.job_id() and step <= before["from_step"] + 1:
        stalls = before["stalls"] + slurm.restarted() - before["restarts"]
    if stalls >= MOST_STALLS:
        raise JobError(
            f"job {slurm.job_id()} was restarted {stalls} times in a row with no progress, and gives up at "
            f"step {step}. Its time limit must exceed its start-up plus the warning that --signal asks for."
        )
    now = {"job": slurm.job_id(), "from_step": step, "restarts": slurm.restarted(), "stalls": stalls}
    with writing(record), replacing(record) as partial:
        partial.write_text(json.dumps(now))
    return stalls
