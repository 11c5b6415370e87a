"""What configs/restart.sh runs after a failure, with srun's exit status. It reads three lines of output."""

import contextlib
import sys

from multinode.cluster.restart import loop
from multinode.console import complain
from multinode.errors import JobError

if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        try:
            if restart := loop.after_failure(int(sys.argv[1]), by_srun=True):
                print(*restart, sep="\n")
        except JobError as error:
            complain(f"the job cannot restart: {error}")
