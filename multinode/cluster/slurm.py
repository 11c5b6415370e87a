"""What we ask of Slurm, and what we read from its variables."""

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping

from multinode.errors import JobError

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the ids of the batch and interactive steps start here


def is_task(env: Mapping[str, str]) -> bool:
    """Whether srun started this process. SLURM_PROCID cannot tell: a batch shell has it too."""
    if not 0 <= int(env.get("SLURM_STEP_ID", -1)) < FIRST_SPECIAL_STEP:
        return False
    # In `srun --pty bash` the task is the shell, and what is typed there runs alone.
    return "SLURM_PTY_PORT" not in env or env.get("SLURM_TASK_PID") == str(os.getpid())


def hostnames(nodelist: str) -> list[str]:
    """gcn[1-3] -> gcn1, gcn2, gcn3"""
    return scontrol("show", "hostnames", nodelist).split() if "[" in nodelist else nodelist.split(",")


def task_hosts(env: Mapping[str, str]) -> list[str]:
    """A node's name once for each of its tasks in this step. The counts read like 4(x2) or 7,1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    nodes = dict.fromkeys(hostnames(env["SLURM_STEP_NODELIST"]))
    return [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]


def gpus_allocated(env: Mapping[str, str]) -> bool:
    names = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_PER_TASK")
    counts = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS")
    return any(env.get(name) for name in names) or any(env.get(name, "0") != "0" for name in counts)


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def in_batch_job() -> bool:
    return job_id() is not None and os.environ.get("ENVIRONMENT") == "BATCH"


def restarted() -> int:
    """How many times Slurm has started this job again."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def default_run_name() -> str | None:
    name = re.sub(r"[^\w.+-]", "_", os.environ.get("SLURM_JOB_NAME", "job"))[:100]
    return f"{name}-{job_id()}" if in_batch_job() else None


def end_step(step: str, cut_off: bool) -> None:
    """Kill ranks that cannot leave by themselves."""
    commands = [["scancel", "--signal=KILL", step]]
    if cut_off and in_batch_job():  # srun would wait until Slurm misses the node, with the GPUs billed
        commands = [["scontrol", "requeue", str(job_id())], ["scancel", str(job_id())]]
    for command in commands:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if subprocess.run(command, timeout=5).returncode == 0:
                return


def scontrol(*words: str) -> str:
    try:
        done = subprocess.run(["scontrol", *words], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise JobError(f"scontrol {words[0]} failed: {error}") from None
    if done.returncode:
        raise JobError(f"scontrol {words[0]} failed: {done.stderr.strip()}")
    return done.stdout
