"""Only one job may use a run folder at a time. The lock ends with its job, even if the job is killed."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
import uuid
from pathlib import Path

from multinode.cluster import slurm
from multinode.cluster.job import Job, parts_of
from multinode.errors import InputError

BEAT = 1.0  # seconds
CACHED = 70  # seconds; NFS remembers for up to a minute that a file did not exist


def hold(job: Job, folder: Path, kind: str = "run") -> None:
    """Lock a run or an output folder until the job's end, and check that every node sees that folder."""
    parts = parts_of(job)
    name = parts.group.ranks.name

    def take() -> str:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held = Lock(folder, kind)
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from None
        parts.ending.on_finish(held.release)
        return held.token

    token = job.once(take)
    seen = job.gather(
        (job.rank == 0 or visible(folder, token, parts.watchdog.timeout), str(folder.absolute()))
    )
    blind, first = [rank for rank, (sees, _) in enumerate(seen) if not sees], seen[0][1]
    if blind and (other := seen[blind[0]][1]) != first:
        raise InputError(
            f"{name([0])} names the {kind} folder {first}, and {name(blind[:1])} names "
            f"{other}. All ranks must name the same one, so do not make its name from the time."
        )
    if blind:
        raise InputError(
            f"{name(blind)} cannot see the {kind} folder {folder}. "
            "It must be on a file system that all nodes share."
        )


class Lock:
    """The kernel's lock, and a heartbeat for file systems whose locks are node-local, as Lustre's may be."""

    def __init__(self, run: Path, kind: str = "run") -> None:
        self.path, self.token, self.host = run / ".lock", uuid.uuid4().hex, socket.gethostname()
        self.released = threading.Event()
        self.file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # Unlike flock(), a lockf() lock is not inherited by loader workers, which may outlive a killed
            # rank.
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            busy, proven = False, f" on {self.host} " in self.read()
        except OSError as error:
            busy, proven = error.errno in (errno.EACCES, errno.EAGAIN), False
        if not busy and not proven and (before := self.read()):
            time.sleep(3 * BEAT)
            busy = self.read() not in (before, "")
        if busy:
            owner = self.read().partition(" |")[0] or "another job"
            flag = "--run_name" if kind == "run" else f"--{kind}"
            raise InputError(f"the {kind} {run} is in use by {owner}. Stop that, or choose another {flag}.")
        self.beat()
        self.thread = threading.Thread(target=self.keep, name="lock", daemon=True)
        self.thread.start()

    def read(self) -> str:
        # Read through our own descriptor, since closing any other one for this file would release the lock.
        return os.pread(self.file, 1024, 0).decode(errors="replace")

    def beat(self) -> None:
        owner = f"job {slurm.job_id()}" if slurm.job_id() else f"process {os.getpid()}"
        os.pwrite(self.file, f"{owner} on {self.host} | {self.token} {time.time()}".ljust(256).encode(), 0)
        os.fsync(self.file)  # otherwise NFS would keep the write in this node's cache

    def keep(self) -> None:
        while not self.released.wait(BEAT):
            with contextlib.suppress(OSError):
                self.beat()

    def release(self) -> None:
        self.released.set()
        self.thread.join()
        os.ftruncate(self.file, 0)
        os.close(self.file)


def visible(run: Path, token: str, timeout: float) -> bool:
    """Whether this rank sees the same folder that rank 0 has locked."""
    deadline = time.monotonic() + min(timeout, CACHED)
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if token.encode() in (run / ".lock").read_bytes():
                return True
        for folder in (run.parent.parent, run.parent, run):  # opening a folder makes NFS ask the server again
            with contextlib.suppress(OSError), os.scandir(folder) as names:
                next(names, None)
        time.sleep(0.1)
    return False
