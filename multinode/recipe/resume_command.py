"""The command that continues a run, for the way in which this job was launched."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

from multinode.cluster import slurm
from multinode.cluster.start.launcher import MONITOR
from multinode.errors import JobError
from multinode.recipe.flags import Flags

SBATCH_FILES = {"vanilla.py": "vanilla.sh", "lightning_train.py": "lightning.sh"}
SBATCH_OPTIONS = {
    "--account": "SLURM_JOB_ACCOUNT",
    "--partition": "SLURM_JOB_PARTITION",
    "--nodes": "SLURM_JOB_NUM_NODES",
    "--cpus-per-task": "SLURM_CPUS_PER_TASK",
    "--array": "SLURM_ARRAY_TASK_ID",
    "--gpus": "SLURM_GPUS",
    "--gpus-per-node": "SLURM_GPUS_PER_NODE",
    "--ntasks-per-node": "SLURM_NTASKS_PER_NODE",
}


def command(flags: Flags, launcher: str) -> str:
    script = Path(sys.argv[0])
    words = [f"--run_name={flags.run_name}", "--resume"]
    if flags.out_dir.resolve() != Flags.out_dir.resolve():
        words.append(f"--out_dir={flags.out_dir}")
    if flags.accelerator != "auto":
        words.append(f"--accelerator={flags.accelerator}")
    if slurm.in_batch_job() and launcher in ("srun", MONITOR) and script.name in SBATCH_FILES:
        options = [
            f"{option}={os.environ[name]}" for option, name in SBATCH_OPTIONS.items() if os.environ.get(name)
        ]
        with contextlib.suppress(JobError, KeyError):  # no variable has the time limit
            options.append(f"--time={slurm.job_fields()['TimeLimit']}")
        if flags.devices:
            words.append(f"--devices={flags.devices}")
        image = os.environ.get("MULTINODE_IMAGE")
        command = shlex.join(["sbatch", *options, str(script.with_name(SBATCH_FILES[script.name])), *words])
        return f"MULTINODE_IMAGE={shlex.quote(image)} {command}" if image else command
    words += [f"--{name}={value}" for name in ("nodes", "devices") if (value := getattr(flags, name))]
    if os.environ.keys() & {"MULTINODE_NODE_RANKS", "MULTINODE_RELAY"} and script.name in SBATCH_FILES:
        return shlex.join(["bash", str(script.with_name(SBATCH_FILES[script.name])), *words])
    before = {
        "srun": ["srun", "python"],
        MONITOR: ["multinode", "run"],
        "torchrun": ["torchrun", "..."],
        "mpirun": ["mpirun", "...", "python"],
    }
    return shlex.join([*before.get(launcher, ["python"]), str(script), *words])
