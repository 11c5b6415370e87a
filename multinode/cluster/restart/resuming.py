"""How an unchanged script resumes, which only its user can say. docs/any-script.md has the rules."""

import contextlib
import glob
import os
import shlex
from pathlib import Path

from multinode.cluster import handoff, slurm
from multinode.cluster.restart.requeue import MOST_STALLS
from multinode.errors import InputError, JobError

ARGUMENTS = "MULTINODE_RESUME_ARGS"
CHECKPOINTS = "MULTINODE_CHECKPOINTS"  # a glob that matches the script's checkpoints
NEWEST = "{checkpoint}"
MOST_REQUEUES = 20  # of a script whose checkpoints we cannot see
HOW = f'set {ARGUMENTS} to the flags by which it resumes, or to "" if it does so by itself'


def is_possible() -> bool:
    return ARGUMENTS in os.environ


def newest() -> tuple[float, str]:
    """The time and the path of the newest checkpoint, or 0 and nothing."""
    found = [(0.0, "")]
    for path in glob.glob(os.path.expanduser(os.environ.get(CHECKPOINTS, ""))):
        with contextlib.suppress(OSError):
            found.append((os.path.getmtime(path), path))
    return max(found)


def arguments(logs: Path) -> tuple[list[str], list[str]]:
    """What to add to the script's arguments, and what to tell the user. `logs` has this job's records."""
    try:
        words = shlex.split(os.environ.get(ARGUMENTS, ""))
    except ValueError as error:
        raise InputError(f"{ARGUMENTS} cannot be split into words: {error}") from None
    if CHECKPOINTS in os.environ and not is_possible():
        raise InputError(f"{CHECKPOINTS} is set, but not how the script resumes: {HOW}.")
    if CHECKPOINTS not in os.environ and any(NEWEST in word for word in words):
        raise InputError(f"{ARGUMENTS} has {NEWEST}, so set {CHECKPOINTS} to a pattern such as 'out/step_*'.")
    if not handoff.count() and not slurm.restarted():
        return [], []
    if not is_possible():
        if handoff.count() or (logs / "joined").exists():
            return [], []
        raise InputError(
            "Slurm has requeued this job, and the script would start from scratch over its own checkpoints. "
            f"Submit it again with the flags that resume it. For a job that goes on by itself, {HOW}."
        )
    saved, path = newest()
    if not handoff.count():
        count_requeue(logs, saved)
    if CHECKPOINTS in os.environ and not path:
        return [], [
            f"Nothing matches {os.environ[CHECKPOINTS]} yet, so the script starts from the beginning."
        ]
    words = [word.replace(NEWEST, path) for word in words]
    return words, [f"Resuming with {shlex.join(words) or 'the same arguments'}."]


def count_requeue(logs: Path, saved: float) -> None:
    """A script that never saves within its time limit would be requeued for ever."""
    stalls = sum(entry["saved"] == saved for entry in handoff.logged(logs))
    handoff.log(logs, saved=saved)
    if CHECKPOINTS in os.environ and stalls >= MOST_STALLS:
        raise InputError(f"giving up: the job was requeued {MOST_STALLS} times with no new checkpoint.")
    if stalls >= MOST_REQUEUES:
        raise InputError(
            f"giving up after {MOST_REQUEUES} requeues. If {CHECKPOINTS} names the script's checkpoints, "
            "a job goes on for as long as it saves new ones."
        )


def note_joined(logs: Path) -> None:
    """A script that calls multinode.join() resumes by itself, so Slurm may requeue it."""
    with contextlib.suppress(OSError):
        (logs / "joined").touch()


def why_no_requeue() -> str | None:
    if not is_possible():
        return f"its script would start from scratch. Next time, {HOW}"
    with contextlib.suppress(JobError):
        if slurm.job_fields().get("Requeue") == "0":
            return "it was submitted with --no-requeue"
    return None


def advice(step: int) -> str:
    """For the end of a failure's report."""
    if not is_possible() and step:
        return f" The script is not restarted, since it would start from scratch. To allow it, {HOW}."
    if step or CHECKPOINTS in os.environ or not (handoff.count() or slurm.restarted()):
        return ""
    return (
        f" The script failed as it resumed. If it had not saved yet, submit it again, and set {CHECKPOINTS} "
        "to the path of its checkpoints: it is then told to resume only once there is one."
    )
