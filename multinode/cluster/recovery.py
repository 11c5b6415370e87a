"""After a failure, decide whether the ranks start again, and on which nodes.

configs/restart.sh runs this file with srun's exit status, and reads the answer from its output.
"""

import contextlib
import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from multinode.cluster import restarts, slurm
from multinode.cluster.rendezvous import say
from multinode.errors import JobError
from multinode.files import saved_steps

PATIENCE = 30  # seconds for which a node that was cut off may come back


class Restart(NamedTuple):
    number: int
    nodes: str  # separated by commas; empty for the same as before
    run: str  # empty if the ranks had made none


def decide(folder: Path, status: int, by_srun: bool) -> Restart | None:
    job, past = restarts.read(folder / "job.json"), restarts.read(folder / "past.json")
    failure = first_failure(folder)
    # scancel of a step kills all its ranks at once too, so under srun only a lone rank counts as killed.
    if not failure and status > 128 + 2 and job and (not by_srun or len(job["nodes"]) == 1):
        failure = {
            "kind": "killed",
            "cause": f"the ranks ended by signal {status - 128}",
            "culprits": [],
            "step": None,
        }
    if not failure or not job.get("max_restarts") or failure["kind"] == "final":
        return None
    if by_srun and slurm.job_fields().get("JobState") != "RUNNING":
        return None

    saved = max(saved_steps(Path(job["run"])), default=0) if "run" in job else 0
    fruitless = past["fruitless"] + 1 if past.get("saved") == saved else 1
    errors = past.get("errors", [])
    if failure["kind"] == "error" and (failure["step"] <= 1 or failure["step"] in errors):
        if failure["step"] in errors:
            say(f"the error came again at step {failure['step']}, so the job does not restart.")
        return None
    if fruitless > job["max_restarts"]:
        say(f"giving up: --max_restarts={job['max_restarts']} is used up, with no new checkpoint in between.")
        return None

    blamed = (
        sorted({job["nodes"][rank] for rank in failure["culprits"]}) if failure["kind"] != "error" else []
    )
    strikes, nodes = Counter(past.get("strikes", {})) + Counter(blamed), list(dict.fromkeys(job["nodes"]))
    action, left_out = "on the same nodes", past.get("left_out", [])
    if by_srun and len(allocated := slurm.hostnames(os.environ["SLURM_JOB_NODELIST"])) > 1:
        lost = unreachable(nodes) if failure["kind"] == "silent" else []
        if bad := lost or [node for node in blamed if strikes[node] >= 2]:
            left_out = left_out + bad
            nodes, action = without(bad, job, [node for node in allocated if node not in nodes + left_out])

    number = past.get("number", 0) + 1
    if job.get("run"):
        entry = {"job": slurm.job_id(), "cause": failure["cause"], "hosts": blamed, "step": failure["step"]}
        restarts.log(Path(job["run"]), **entry, from_step=saved, action=action if nodes else "requeued")
    if not nodes:
        say(f"requeueing the job {action}.")
        slurm.requeue_without(left_out)
        return None
    say(f"restart {fruitless} of {job['max_restarts']}: the ranks start again {action}, from step {saved}.")
    if failure["kind"] == "error":
        errors.append(failure["step"])
    restarts.tell(
        "past",
        number=number,
        saved=saved,
        fruitless=fruitless,
        errors=errors,
        strikes=strikes,
        left_out=left_out,
    )
    run = job.get("run", "") if job.get("recorded") else ""
    return Restart(number, ",".join(nodes) if left_out else "", run)


def first_failure(folder: Path) -> dict[str, Any]:
    """The report of the lowest rank, since rank 0 hears from all. The files are removed for the next try."""
    files = sorted(folder.glob("failure_*.json"), key=lambda file: int(file.stem.partition("_")[2]))
    failure = restarts.read(files[0]) if files else {}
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


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        try:
            if restart := decide(Path(os.environ[restarts.FOLDER]), int(sys.argv[1]), by_srun=True):
                print(*restart, sep="\n")
        except JobError as error:
            say(f"the job cannot restart: {error}")
