"""After a failure, decide whether the ranks start again, and on which nodes."""

import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from multinode.cluster import handoff, slurm
from multinode.cluster.restart import resuming
from multinode.console import complain
from multinode.files import saved_steps

PATIENCE = 30  # seconds for which a node that was cut off may come back


class Restart(NamedTuple):
    number: int
    nodes: str  # separated by commas; empty for the same as before
    run: str  # empty if the ranks had made none


def decide(folder: Path, status: int, by_srun: bool) -> Restart | None:
    """`folder` is the supervisor's, and `status` the exit status of the ranks."""
    job, earlier = handoff.read(folder / "job.json"), handoff.logged(folder)
    failure = first_failure(folder) or unreported_failure(status, job, by_srun)
    if not failure or not job.get("max_restarts") or failure["kind"] == "final":
        return None
    if by_srun and slurm.job_fields().get("JobState") != "RUNNING":
        return None

    # A script with checkpoints of its own tells us no step, so the time of its newest stands for one.
    saved = max(saved_steps(Path(job["run"])), default=0) if "run" in job else resuming.newest()[0]
    fruitless = 1 + sum(entry["from_step"] == saved for entry in earlier)
    if gives_up(failure, job, earlier, saved, fruitless):
        if "epilogue" in job:
            print(job["epilogue"], file=sys.stderr)
        return None

    culprits = [] if failure["kind"] == "error" else failure["culprits"]
    blamed = sorted({job["nodes"][rank] for rank in culprits})
    nodes, action = list(dict.fromkeys(job["nodes"])), "on the same nodes"
    left_out = earlier[-1]["left_out"] if earlier else []
    if by_srun and len(allocated := slurm.hostnames(os.environ["SLURM_JOB_NODELIST"])) > 1:
        lost = unreachable(nodes) if failure["kind"] == "silent" else []
        blamed_before = {node for entry in earlier for node in entry["hosts"]}
        if bad := lost or [node for node in blamed if node in blamed_before]:
            left_out = left_out + bad
            nodes, action = without(bad, job, [node for node in allocated if node not in nodes + left_out])

    entry = {"job": slurm.job_id(), "kind": failure["kind"], "cause": failure["cause"], "hosts": blamed}
    entry |= {"step": failure["step"], "from_step": saved, "left_out": left_out}
    for place in {folder, Path(job.get("run", folder))}:
        handoff.log(place, **entry, action=action if nodes else "requeued")
    if not nodes:
        complain(f"requeueing the job {action}.")
        slurm.requeue_without(left_out)
        return None
    action += f", from step {saved}" if "run" in job else ""
    complain(f"restart {fruitless} of {job['max_restarts']}: the ranks start again {action}.")
    run = job.get("run", "") if job.get("recorded") else ""
    return Restart(len(earlier) + 1, ",".join(nodes) if left_out else "", run)


def gives_up(
    failure: dict[str, Any], job: dict[str, Any], earlier: list[dict[str, Any]], saved: float, fruitless: int
) -> bool:
    if failure["kind"] == "error":
        # An unchanged script's steps are counted from each start, so they cannot be compared.
        key, value = ("step", failure["step"]) if "run" in job else ("from_step", saved)
        if any(entry["kind"] == "error" and entry[key] == value for entry in earlier):
            complain(f"the error came again at step {failure['step']}, so the job does not restart.")
            return True
        if failure["step"] <= 1:
            return True
    if fruitless > job["max_restarts"]:
        complain(
            f"giving up: --max_restarts={job['max_restarts']} is used up, with no new checkpoint in between."
        )
        return True
    return False


def unreported_failure(status: int, job: dict[str, Any], by_srun: bool) -> dict[str, Any]:
    """All ranks were killed at once. Under srun, scancel of a step does that too, which is no failure."""
    number = status - 128
    if number <= 2 or number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM) or not job:
        return {}
    if by_srun and len(job["nodes"]) > 1:
        return {}
    return {"kind": "killed", "cause": f"the ranks ended by signal {number}", "culprits": [], "step": None}


def first_failure(folder: Path) -> dict[str, Any]:
    """The report of the lowest rank, since rank 0 hears from all. The files are removed for the next try."""
    files = sorted(folder.glob("failure_*.json"), key=lambda file: int(file.stem.partition("_")[2]))
    failure = handoff.read(files[0]) if files else {}
    for file in files:
        file.unlink()
    return failure


def unreachable(nodes: list[str]) -> list[str]:
    """Those whose slurmd does not answer. srun would wait for them until Slurm gives them up."""
    deadline, waiting = time.monotonic() + PATIENCE, slurm.daemon_addresses(nodes)
    while waiting and time.monotonic() < deadline:
        for node, address in list(waiting.items()):
            try:
                socket.create_connection(address, 2).close()
                del waiting[node]
            except OSError:
                time.sleep(0.5)
    return list(waiting)


def without(bad: list[str], job: dict[str, Any], spares: list[str]) -> tuple[list[str], str]:
    """The nodes to go on with, and that in words. There are none if the job should be requeued."""
    ranks, names = [node for node in job["nodes"] if node not in bad], ", ".join(bad)
    good = list(dict.fromkeys(ranks))
    if len(spares) >= len(bad):
        return good + spares[: len(bad)], f"with {', '.join(spares[: len(bad)])} in place of {names}"
    if ranks and "global_batch_size" in job and job["global_batch_size"] % len(ranks) == 0:
        return good, f"without {names}"
    if slurm.in_batch_job() and slurm.job_fields().get("Requeue") == "1":
        return [], f"with {names} excluded"
    same = list(dict.fromkeys(job["nodes"]))
    return same, f"on the same nodes, since it can neither do without {names} nor requeue"
