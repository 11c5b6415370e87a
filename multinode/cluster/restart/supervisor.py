"""Under --devices, start this machine's ranks again after a failure. configs/restart.sh does it for Slurm."""

import os
import sys
import tempfile
from pathlib import Path

from multinode.cluster import handoff, signals
from multinode.cluster.restart import code, policy
from multinode.cluster.start import spawn
from multinode.cluster.start.launcher import Place


def run(processes: int, place: Place) -> int:
    """For ranks that are the whole job. Returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="multinode.") as folder:
        os.environ[handoff.FOLDER] = folder
        while True:
            status = spawn.run(processes, place, code.arguments_as_started(sys.orig_argv[1:]))
            if not status or signals.received:
                return status
            restart = policy.decide(Path(folder), status, by_srun=False)
            if not restart:
                return status
            os.environ.update({handoff.COUNT: str(restart.number), handoff.RUN: restart.run})
