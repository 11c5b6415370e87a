"""Resume an unchanged script with the arguments that its user supplies. docs/any-script.md has the rules."""

import contextlib
import glob
import os
import re
import shlex
import zlib
from pathlib import Path
from typing import Any

from multinode.cluster import records, slurm
from multinode.cluster.restart import imports, overrides, requeue
from multinode.cluster.restart.policy import History
from multinode.errors import InputError
from multinode.files import saved_steps

ARGUMENTS = "MULTINODE_RESUME_ARGS"
CHECKPOINTS = "MULTINODE_CHECKPOINTS"  # a glob that matches the script's checkpoints
NEWEST = "{checkpoint}"
MOST_REQUEUES = 20  # of a script whose checkpoints we cannot see
HOW = f'set {ARGUMENTS} to the flags by which it resumes, or to "" if it does so by itself'


def is_possible() -> bool:
    return ARGUMENTS in os.environ


def read_arguments() -> list[str]:
    """Validate the two environment variables, and return the arguments to add when the script resumes."""
    try:
        words = [slurm.fill_in(word) for word in shlex.split(os.environ.get(ARGUMENTS, ""))]
    except ValueError as error:
        raise InputError(f"{ARGUMENTS} cannot be split into words: {error}") from None
    if CHECKPOINTS in os.environ and not is_possible():
        raise InputError(f"{CHECKPOINTS} is set, but not how the script resumes: {HOW}.")
    if CHECKPOINTS not in os.environ and any(NEWEST in word for word in words):
        raise InputError(f"{ARGUMENTS} has {NEWEST}, so set {CHECKPOINTS} to a pattern such as 'out/step_*'.")
    if CHECKPOINTS in os.environ and (index := os.environ.get("SLURM_ARRAY_TASK_ID")):
        own = rf"(?<![\d*?\]])({index}|{slurm.job_id()})(?![\d*?\[])"  # 1* would match element 10 too
        if not re.search(own, slurm.fill_in(f"{Path.cwd().name}/{os.environ[CHECKPOINTS]}")):
            raise InputError(
                f"{CHECKPOINTS}={os.environ[CHECKPOINTS]} would match the checkpoints of the array's other "
                "elements too. Put %a or {job} in it, with no wildcard beside that, as in 'sweep/%a/*.ckpt'."
            )
    return words


def checkpoints(started: float, history: History) -> list[list[Any]]:
    """The time and path of each checkpoint of this job that has not failed to load, the newest first."""
    pattern = os.path.expanduser(slurm.fill_in(os.environ.get(CHECKPOINTS, "")))
    found: list[Any] = [[saved_at(Path(path)), path] for path in glob.glob(pattern, recursive=True)]
    unloadable = [entry["resumed_from"] for entry in history if entry.get("unloadable")]
    return sorted((one for one in found if one[0] >= started and one not in unloadable), reverse=True)


def saved_at(path: Path) -> float:
    """For a folder, when most of its bytes were written, so that scores that are added later do not count."""
    files = []
    for file in [path, *path.rglob("*")]:
        with contextlib.suppress(OSError):
            about = file.stat()
            # A copy from another machine may be dated in the future, but its ctime is always by our clock.
            files += [(min(about.st_mtime, about.st_ctime), about.st_size)] * file.is_file()
    half = sum(size for _, size in files) / 2
    for moment, size in sorted(files):
        if size and (half := half - size) <= 0:
            return moment
    return -1


def prepare(command: list[str], logs: Path) -> dict[str, Any]:
    """On rank 0: the arguments to add, what to tell the user, and the command's record in `logs`."""
    words, again = read_arguments(), bool(records.count() or slurm.restarted())
    record = logs / f"command_{zlib.crc32(repr(command).encode()):08x}.json"  # a job may run several
    earlier = [file for file in [record, *logs.glob("command_*.json")] if again and os.path.exists(file)]
    known = records.read(earlier[0] if earlier else None)
    multirun = known.get("multirun") or overrides.is_multirun(command[1:])
    if multirun and any(NEWEST in word for word in words):
        raise InputError(
            f"under Hydra's --multirun, {NEWEST} would resume every trial from the checkpoint of one. "
            "Submit the sweep as an array, as in: sbatch --array=0-2 submit.sh train.py seed=%a"
        )
    plan: dict[str, Any] = {"resume": [], "notes": [], "record": str(record), "resumed_from": None}
    try:
        if not earlier:
            logs.mkdir(parents=True, exist_ok=True)
            record.write_text("{}")
            records.update(record, started=record.stat().st_mtime)  # by the clock that dates checkpoints
            return plan | records.read(record)
    except OSError as error:
        if is_possible() or again:
            raise InputError(f"cannot write {record}, by which the job resumes: {error.strerror}") from None
        return plan | {"started": 0}

    plan["started"] = started = known.get("started", 0)
    if not is_possible() and not records.count() and not known.get("resumes_itself"):
        raise InputError(
            "Slurm has requeued this job, and the script would start from scratch over its own checkpoints. "
            f"Submit it again with the flags that resume it. For a job that goes on by itself, {HOW}."
        )
    if "first_run" not in known and (edited := imports.edited(Path(command[0]).parent, started)):
        plan["notes"].append(f"Warning: {imports.listed(edited)} changed since this job first started.")
    if not is_possible():
        return plan
    found = checkpoints(started, history := records.history(logs))
    limit = requeue.MOST_STALLS if CHECKPOINTS in os.environ else MOST_REQUEUES
    requeue.count(logs, found[0][0] if found else 0, "requeued by Slurm or at the time limit", limit=limit)
    if CHECKPOINTS in os.environ and not found:
        pattern = os.environ[CHECKPOINTS]
        plan["notes"].append(f"This job has saved nothing that matches {pattern}, so it gets no {ARGUMENTS}.")
        return plan
    if history and history[-1].get("unloadable"):
        plan["notes"].append(
            f"The script failed before its first step from {history[-1]['resumed_from'][1]}."
        )
    if any(NEWEST in word for word in words):
        plan["resumed_from"] = found[0]
    plan["hydra"] = known.get("hydra", False)
    fill_in = overrides.fill_in if plan["hydra"] else str.replace
    words = [fill_in(word, NEWEST, found[0][1] if found else "") for word in words]
    told = f"Resuming with {shlex.join(words)}." if words else "Starting again with the same arguments."
    return plan | {"resume": words, "notes": [*plan["notes"], told]}


def refuse_another_run(record: Path | None, run: Path) -> None:
    """Refuse a restarted script that names a different run folder than the one it has saved in."""
    before = Path(records.read(record).get("first_run", run)).absolute()
    if (records.count() or slurm.restarted()) and before.resolve() != run.resolve() and saved_steps(before):
        raise InputError(
            f"the script was started again to go on with {before}, but now gives Checkpoints the folder "
            f"{run}. It would train from the beginning. Name the folder by the job's id, and not by the time."
        )
    records.update(record, first_run=str(run.absolute()))


def advice(step: int) -> str:
    """Advice on resuming, to append to a failure report."""
    if not is_possible() and step:
        return f" The script is not restarted, since it would start from scratch. To allow it, {HOW}."
    if step or CHECKPOINTS in os.environ or not (records.count() or slurm.restarted()):
        return ""
    return (
        f" The script failed as it resumed. If it had not saved yet, submit it again, and set {CHECKPOINTS} "
        "to the path of its checkpoints: it is then told to resume only once there is one."
    )
