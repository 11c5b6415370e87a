"""The gpt task, whose import lasts until a signal comes, in a job's first three starts."""

import os
import time
from pathlib import Path

from multinode.cluster import signals
from multinode.tasks.gpt import GPTTask

RESTART = int(os.environ.get("SLURM_RESTART_COUNT", 0))
Path(f"importing_{RESTART}_{os.environ['SLURM_PROCID']}").touch()
while RESTART < 3 and not signals.received:
    time.sleep(0.05)


class SlowImport(GPTTask):
    pass
