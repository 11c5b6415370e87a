"""Start this node's ranks when no launcher did, and stay until they have all ended."""

import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from types import FrameType

from multinode.cluster import signals
from multinode.cluster.start import secret
from multinode.cluster.start.launcher import Place

GRACE = 10  # seconds for the ranks to report a failure and exit, on top of any time to save
PR_SET_PDEATHSIG = 1


def run(
    processes: int, place: Place, arguments: list[str], node_ranks: int | None = None, saving: float = 0
) -> int:
    """Run Python with these arguments once for each rank. Returns the job's exit status."""
    with socket.socket() as reserved:
        # Bound but not listening: the kernel gives the port to nobody else, and rank 0 can still take it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        ranks, own_secret = [], secrets.token_hex()
        for rank in range(processes):
            env = os.environ | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(processes)}
            if node_ranks:  # this is a Slurm task, whose ranks join those of the other tasks
                env["MULTINODE_NODE_RANKS"] = str(node_ranks)
            elif place.launcher != "NODE_RANK":
                env |= {"RANK": str(rank), "WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
                env |= {"MASTER_PORT": str(reserved.getsockname()[1]), secret.VARIABLE: own_secret}
            ranks.append(subprocess.Popen([sys.executable, *arguments], env=env, preexec_fn=follow))
        return supervise(ranks, GRACE + saving)


def follow() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)  # blocked until the rank has joined the job
    die_with_parent()


def die_with_parent() -> None:
    """Have the kernel end this process if its parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def supervise(ranks: list[subprocess.Popen[bytes]], grace: float) -> int:
    def forward(number: int, frame: FrameType | None) -> None:
        if number in signals.STOPS:
            signals.note(number, frame)  # a second Ctrl-C exits here
        for rank in ranks:
            # The terminal sends Ctrl-C to the ranks too, and they would count ours as the second.
            rank.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    for number in signals.STOPS:
        signal.signal(number, forward)
    signals.catch_others(forward)
    for early in list(signals.received):
        forward(signal.SIGTERM if early == signal.SIGINT else early, None)
    failed, deadline = 0, float("inf")
    while None in (statuses := [rank.poll() for rank in ranks]):
        if not failed and (failed := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + grace
        if time.monotonic() > deadline:
            for rank in ranks:
                rank.kill()
        time.sleep(0.05)
    failed = failed or next(filter(None, statuses), 0)
    return 128 - failed if failed < 0 else failed
