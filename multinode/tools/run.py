"""multinode run: any script that works under torchrun, on this machine or on the nodes of an allocation."""

import os
import sys

from multinode.cluster import slurm
from multinode.cluster.script import launch
from multinode.errors import InputError
from multinode.tools import job


def main(
    script: list[str],
    module: list[str] | None,
    devices: int | None,
    timeout: float,
    max_restarts: int,
    accelerate_config: str | None,
    python: str | None,
) -> None:
    command = ["-m", *module, *script] if module else script[script[:1] == ["--"] :]
    if not command:
        raise InputError("name the script to run, as in: multinode run train.py")
    if (devices is not None and devices < 1) or timeout <= 0 or max_restarts < 0:
        raise InputError("--devices and --timeout must be above 0, and --max_restarts 0 or more")
    if is_allocation_shell():
        words = sys.argv[sys.argv.index("run") + 1 :]
        ours = [] if os.environ.get("MULTINODE_IMAGE") else [f"--python={sys.executable}"]
        job.main("./submit.sh", [*ours, *words])  # a site file of the user's is looked for beside that file
    sys.exit(launch.run(command, devices, timeout, max_restarts, accelerate_config, python))


def is_allocation_shell() -> bool:
    """Whether this is the shell of an allocation, in which srun has yet to start the ranks.

    A shell of `srun --pty` on a single node does not count, since it already runs on that node.
    """
    env = os.environ
    on_its_node = "SLURM_PTY_PORT" in env and env.get("SLURM_JOB_NUM_NODES") == "1"
    return bool(slurm.job_id()) and not slurm.is_task(env) and not on_its_node and "RANK" not in env
