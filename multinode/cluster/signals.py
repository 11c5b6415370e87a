"""The signals that stop a job. A handler only records a signal, and the ranks act on it between steps."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import psutil

STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
OTHERS = (signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)  # these are only passed on to a script
received: dict[int, float] = {}  # when each signal first came


def install(then: Callable[[int, FrameType | None], None] | None = None) -> object:
    """Install and return a handler that records the signal and, except in a forked child, calls `then`."""
    owner = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        note(number, frame)
        if then and os.getpid() == owner:
            then(number, frame)

    for number in STOPS:
        signal.signal(number, handle)
    unblock()
    return handle


class Held:
    """Defers the stop signals to the end of a step in a user's script. The script's handlers still run."""

    def __init__(self, on_signal: Callable[[], None]) -> None:
        self.on_signal = on_signal
        self.theirs: dict[int, Any] = {}  # the handlers that ours has replaced
        self.ours: object = None

    def hold(self) -> None:
        # The script may have put a handler of its own in the place of ours, since an earlier call.
        present: dict[int, Any] = {number: signal.getsignal(number) or signal.SIG_DFL for number in STOPS}
        if theirs := {number: handler for number, handler in present.items() if handler is not self.ours}:
            self.theirs |= theirs
            self.ours = install(self.pass_on)

    def pass_on(self, number: int, frame: FrameType | None) -> None:
        self.on_signal()
        if callable(handler := self.theirs[number]) and handler is not signal.default_int_handler:
            handler(number, frame)

    def release(self) -> None:
        for number, handler in self.theirs.items():
            signal.signal(number, handler)


def catch_others(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in OTHERS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as HUP is under nohup
            signal.signal(number, handler)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)  # start/spawn.py blocks them while a rank starts


def reason() -> str | None:
    """ "stop" after TERM or Ctrl-C, and "requeue" after USR1 alone."""
    if received.keys() - {signal.SIGUSR1}:
        return "stop"
    return "requeue" if received else None


def note(number: int, frame: FrameType | None) -> None:
    now = time.monotonic()
    # A second Ctrl-C ends the job, but one Ctrl-C arrives twice if a container's runtime passes it on too.
    # A second TERM does not: Slurm sends two at the time limit.
    if number == signal.SIGINT and now - received.get(number, now) > 0.25:
        exit_now(128 + number)
    received.setdefault(number, now)


def ignore_signals(worker: int = 0) -> None:
    """A worker_init_fn. Slurm signals every process, and a rank whose loader worker dies cannot save."""
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def obey_the_rank() -> None:  # at its exit, Python ends the workers by TERM and waits for them
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_the_rank, daemon=True).start()


def exit_now(status: int) -> NoReturn:
    """Kill all child processes and exit at once. A normal exit could wait for ever on a collective."""
    kill_children(os.getpid())
    os._exit(status)


def kill_children(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.pid != os.getpid():  # a monitor may be the child of its script
                    child.kill()
