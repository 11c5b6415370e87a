"""What a rank is doing: the phase that it has marked, and what the stacks of its threads add to that."""

import contextlib
import gc
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType

PACKAGE = f"{Path(__file__).parents[2]}/"
DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py")
COMPILERS = ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py")
COLLECTIVES = ["/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/cuda/"]
COLLECTIVES += ["/site-packages/horovod/", "/site-packages/deepspeed/", "/site-packages/fairscale/"]
COLLECTIVES += ["/multinode/cluster/group.py"]
PLUMBING = ("/lightning/", "/torch/nn/modules/module.py", "/torch/utils/_contextlib.py")


@dataclass
class Status:
    """A rank's heartbeat."""

    marks: int = 0  # how many phases it has begun; the rank with the fewest is behind
    step: int = 0
    phase: str = "starting"
    slow: bool = True  # in work that may rightly take longer than --timeout
    watched: bool = True  # False in a loop that reports no progress, which may take any time
    debugging: bool = False
    waiting: bool = False  # inside a collective, so probably for someone else
    stack: str = ""

    def __str__(self) -> str:
        return f"step {self.step}, {self.phase}"


# A loader worker that is forked during the pause below would never collect garbage.
PAUSE = threading.Lock()
os.register_at_fork(before=PAUSE.acquire, after_in_parent=PAUSE.release, after_in_child=PAUSE.release)


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Python 3.11 can collect garbage in the middle of reading another thread's frames. Freeing a tensor
    then lets that thread run, and the process deadlocks (CPython issue 106883) or reads a freed frame.
    """
    with PAUSE:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)  # gc.disable() and gc.enable() could undo the script's own use of them
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


@without_garbage_collection()
def observe(status: Status, with_stack: bool) -> Status:
    """Add what this process's stacks reveal."""
    frames = sys._current_frames()
    # Holding this function's own frame would make a cycle, and keep the other frames' tensors alive with it.
    del frames[threading.get_ident()]
    main = frames.get(threading.main_thread().ident or 0)
    files = {frame.f_code.co_filename for top in frames.values() for frame, _ in traceback.walk_stack(top)}
    seen = replace(status)
    seen.debugging = any(file.endswith(DEBUGGERS) for file in files)
    if any(file.endswith(COMPILERS) for file in files):
        seen.phase, seen.slow = "compiling", True
    if main and with_stack:
        seen.waiting = any(library in main.f_code.co_filename for library in COLLECTIVES)
        seen.stack = short_stack(main)
    return seen


def short_stack(frame: FrameType) -> str:
    """Few enough lines that `tail` shows the culprit too."""
    frames = list(traceback.extract_stack(frame))
    kept = [frame for frame in frames[:-1] if not any(name in frame.filename for name in PLUMBING)]
    lines = [f'  File "{f.filename}", line {f.lineno}, in {f.name}: {f.line}' for f in kept + frames[-1:]]
    return "\n".join(lines if len(lines) <= 12 else [*lines[:4], "  ...", *lines[-7:]])


def is_users(file: str) -> bool:
    """Whether a file of code is the user's own, and neither a library's nor ours."""
    return "/lib/python" not in file and not file.startswith((PACKAGE, "<"))


@without_garbage_collection()
def in_users_code() -> bool:
    """Whether the main thread is somewhere inside it."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return bool(main) and any(is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(main))
