"""What configs/restart.sh runs after a failure, with srun's exit status. It reads three lines of output.

Users have their own copies of that script, so this module's name and its output must stay as they are.
"""

import contextlib
import os
import sys
from pathlib import Path

from multinode.cluster import handoff
from multinode.cluster.restart import policy
from multinode.console import complain
from multinode.errors import JobError

if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        try:
            if restart := policy.decide(Path(os.environ[handoff.FOLDER]), int(sys.argv[1]), by_srun=True):
                print(*restart, sep="\n")
        except JobError as error:
            complain(f"the job cannot restart: {error}")
