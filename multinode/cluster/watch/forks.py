"""Notice a child process that deadlocks as it is forked, as one can before Python 3.11.10.

Loader workers are forked just before a first batch, which may take two hours. Without this check, the job
would stand still for that long.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable


def watch(timeout: float, on_deadlock: Callable[[], None]) -> None:
    """After each fork, wait until the child runs Python code again. That takes a few milliseconds."""
    watched, pipe = os.getpid(), threading.local()  # two threads may fork at the same time

    def before() -> None:
        pipe.reader, pipe.writer = multiprocessing.Pipe(duplex=False)

    def in_child() -> None:
        with pipe.reader, pipe.writer:
            pipe.writer.send(True)

    def in_parent() -> None:
        pipe.writer.close()  # so that the wait also ends if the fork has failed, or the child has died
        with pipe.reader:
            if os.getpid() == watched and not pipe.reader.poll(timeout):
                on_deadlock()

    os.register_at_fork(before=before, after_in_child=in_child, after_in_parent=in_parent)
