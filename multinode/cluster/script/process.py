"""The script's process: its output, which also goes to the rank's own log, and what its probe tells."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import psutil

from multinode.cluster import signals
from multinode.cluster.link import Message
from multinode.cluster.script.waiting import State
from multinode.cluster.start import spawn
from multinode.console import say

PROBE = Path(__file__).with_name("probe")
GRACE = 8  # seconds to leave after a failure; the supervisors kill what is left after ten


class Script:
    def __init__(self, arguments: list[str], env: Mapping[str, str], log: Path) -> None:
        self.log, self.muted = open_log(log), False
        self.last_state, self.last_heard = State(), time.monotonic()
        self.events: queue.SimpleQueue[Message] = queue.SimpleQueue()  # the probe's other messages
        (out, their_out), (err, their_err), (probe, their_probe) = channel(1), channel(2), os.pipe()
        self.counter = tempfile.TemporaryFile()  # noqa: SIM115
        self.counter.truncate(8)
        descriptors = their_probe, self.counter.fileno()
        paths = os.pathsep.join(filter(None, [str(PROBE), env.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            env={**env, "PYTHONPATH": paths, "MULTINODE_PROBE": " ".join(map(str, descriptors))},
            stdout=their_out,
            stderr=their_err,
            pass_fds=descriptors,
            start_new_session=True,  # as under torchrun, Ctrl-C reaches the script only through us
            preexec_fn=prepare,
        )
        for descriptor in (their_out, their_err, their_probe):
            os.close(descriptor)
        self.readers = [
            threading.Thread(target=self.copy, args=(out, sys.stdout.fileno()), daemon=True),
            threading.Thread(target=self.copy, args=(err, sys.stderr.fileno()), daemon=True),
            threading.Thread(target=self.listen, args=(probe,), daemon=True),
        ]
        for reader in self.readers:
            reader.start()

    def copy(self, source: int, target: int) -> None:
        with contextlib.suppress(OSError):  # a terminal ends with an error
            while data := os.read(source, 2**16):
                self.write_to_log(data)
                with contextlib.suppress(OSError), open(target, "wb", closefd=False) as shared:
                    shared.write(b"" if self.muted else data)

    def write_to_log(self, data: bytes) -> None:
        if self.log:
            with contextlib.suppress(OSError):  # a full disk must not end the training
                self.log.write(data)

    def listen(self, source: int) -> None:
        with open(source) as lines, contextlib.suppress(ValueError):  # a kill may cut the last line short
            for message in map(json.loads, lines):
                if "state" in message:
                    self.last_state, self.last_heard = State(**message["state"]), time.monotonic()
                    continue
                if "raised" in message:
                    self.write_to_log(message["raised"][0].encode(errors="backslashreplace"))
                self.events.put(message)

    def state(self) -> State:
        step = int.from_bytes(os.pread(self.counter.fileno(), 8, 0), sys.byteorder)
        return replace(self.last_state, step=step, answers=time.monotonic() - self.last_heard < 5)

    def is_stopped(self) -> bool:
        """As by SIGSTOP. Under a debugger, a process has another status."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait(self, seconds: float | None = None) -> int | None:
        """Its exit status, which is negative after a signal, or None if it still runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
            # Its last output may still be on the way. But a child that it has left may hold the pipes open.
            while self.readers:
                self.readers.pop().join(1)
        return self.process.returncode

    def mute(self) -> None:
        """From now on its output goes only to its own log, so that the job's log ends with the cause."""
        self.muted = True

    def end(self, terminate: bool) -> None:
        if terminate:
            self.send_signal(signal.SIGTERM)
        self.wait(0 if self.is_stopped() else GRACE)
        self.kill()

    def kill(self) -> None:
        signals.kill_children(os.getpid())
        with contextlib.suppress(OSError):  # the children of a script that has died are no longer ours
            os.killpg(self.process.pid, signal.SIGKILL)


def open_log(path: Path) -> BinaryIO | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab", buffering=0)
    except OSError as error:
        say(f"Warning: cannot write {path}: {error.strerror}. This rank's output goes only to the job's log.")
        return None


def channel(stream: int) -> tuple[int, int]:
    """A pipe, or a terminal if our own stream is one, since progress bars and colours depend on that."""
    if not os.isatty(stream):
        return os.pipe()
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    termios.tcsetwinsize(theirs, termios.tcgetwinsize(stream))
    return ours, theirs


def prepare() -> None:
    spawn.die_with_parent()
    # Slurm's warning of the time limit would kill a script that has no handler, and its loader workers.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
