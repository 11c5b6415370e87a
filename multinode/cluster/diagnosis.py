"""Put a failure into words: which rank, on which host, why, and what to change."""

import contextlib
import gc
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from multinode.errors import Deadlock, JobError

Advice = dict[str, str]

PACKAGE = f"{Path(__file__).parent.parent}/"
DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py")
COMPILERS = ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py")
COLLECTIVES = ["/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/torch/cuda/"]
COLLECTIVES += ["/site-packages/horovod/", "/site-packages/deepspeed/", "/site-packages/fairscale/"]
PLUMBING = ("/lightning/", "/torch/nn/modules/module.py", "/torch/utils/_contextlib.py")
HARDWARE = r"CUDA error|HIP error|AcceleratorError|CUBLAS_STATUS|CUDNN_STATUS|\bECC\b|NCCL|gloo/transport"
HARDWARE += r"|Dist(Backend|Network|Store)Error|HorovodInternalError|Connection\w*Error"
HARDWARE += r"|Connection (reset|closed)|Stale file handle|Input/output error"
# What to do about each kind of failure. A script may put it in terms of its own flags, in Watchdog.advice.
ADVICE = {
    "killed": "try fewer loader workers, smaller batches, or more --mem.",
    "slow": "If that work is healthy but slow, call job.mark(name, slow=True) before it.",
    "memory": "Out of memory. Try smaller batches, activation checkpointing or sharding.",
    "unused": "Some parameters got no gradient. Freeze them, or give DDP find_unused_parameters=True.",
    "branches": "If the model takes different branches on different ranks, their collectives do not match.",
}


@dataclass
class Status:
    """A rank's heartbeat."""

    marks: int = 0  # how many phases it has begun; the rank with the fewest is behind
    step: int = 0
    phase: str = "starting"
    slow: bool = True  # in work that may rightly take longer than --timeout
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
    seen = Status(status.marks, status.step, status.phase, status.slow)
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


def name(ranks: list[int], hosts: list[str]) -> str:
    """rank 2 on gcn2, rank 3 on gcn2"""
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return ", ".join(f"rank {rank} on {hosts[rank]}" for rank in ranks[:8]) + more


def dead(rank: int, hosts: list[str], last: Status, advice: Advice) -> str:
    return (
        f"{name([rank], hosts)} died without a word, last heard at {last}. It crashed or was killed. "
        f"Usually the kernel has killed it because the node ran out of memory: {(ADVICE | advice)['killed']}"
    ) + branches(last, advice)


def silent(ranks: list[int], hosts: list[str], last: Status, timeout: float) -> str:
    return (
        f"{name(ranks, hosts)} stopped answering for {timeout:g} s, last heard at {last}: frozen, or cut off "
        f"from the network. If it happens again, submit with --exclude={hosts[ranks[0]]} and report the node."
    )


def deadlocked_fork(rank: int, hosts: list[str], status: Status, timeout: float) -> Deadlock:
    return Deadlock(
        f"{name([rank], hosts)} forked a process at {status}, and it did not start within {timeout:g} s. "
        "Before 3.11.10, Python can deadlock a loader worker like this (CPython issue 112275). If it "
        "happens often, use a later Python."
    )


def stuck(
    statuses: dict[int, Status], hosts: list[str], seconds: float, advice: Advice
) -> tuple[str, list[int]]:
    """The message, and the ranks that the others wait for."""
    least = min(status.marks for status in statuses.values())
    behind = [rank for rank, status in statuses.items() if status.marks == least]
    # Ranks may call mark() unequally often, so a rank that is outside any collective is blamed first.
    busy = [rank for rank, status in statuses.items() if not status.waiting]
    culprits = [rank for rank in behind if rank in busy] or busy or behind
    status = statuses[culprits[0]]
    fix = (ADVICE | advice)["slow"]
    if all(other.waiting and other.marks == least for other in statuses.values()):
        fix = "All ranks wait for each other, which points at the network: run `srun multinode doctor`."
    if all(other.waiting for other in statuses.values()):
        fix += branches(status, advice)
    return (
        f"stack of rank {culprits[0]}:\n{status.stack}\n"
        f"multinode: {name(culprits, hosts)} made no progress for {seconds:g} s, stuck at {status}. {fix}"
    ), culprits if len(culprits) < len(statuses) else []


def branches(status: Status, advice: Advice) -> str:
    in_model = status.phase in ("forward", "backward", "optimizer")
    return f" {(ADVICE | advice)['branches']}" if in_model else ""


def explain(error: BaseException, who: str, status: Status, advice: Advice) -> tuple[int, str]:
    """The exit status and the message for an exception."""
    if isinstance(error, JobError):
        return error.status, str(error)
    text = "".join(traceback.format_exception_only(error)).strip()
    trace = "".join(traceback.format_exception(error)).strip().removesuffix(text)
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if worker := re.search(r"Original Traceback.*?\n((?: .*\n)+)(.*)", text + "\n"):
        # torch raises a loader worker's exception again in the rank, with the real traceback as its text.
        places += re.findall(r'^  File "(.*)", line (\d+)', worker[1], re.MULTILINE)
        trace, text = f"{trace}{text[: worker.start(2)]}", text[worker.start(2) :]
    own = [
        f"{file}:{line}"
        for file, line in places
        if "/lib/python" not in file and not file.startswith(PACKAGE)
    ]
    line = f", in {own[-1]}" if own else ""
    message = f"traceback of {who}:\n{trace}multinode: {who} failed at {status}{line}: {text}"
    if out_of_memory(error):
        message += f"\n{(ADVICE | advice)['memory']}"
    if "Expected to have finished reduction" in text:
        message += f"\n{(ADVICE | advice)['unused']}"
    return 1, message


def cause(message: str) -> str:
    """The sentence of one of these messages that says what has happened, without the stack and the advice."""
    return message.rpartition("multinode: ")[2].partition("\n")[0].partition(". ")[0]


def kind_of(error: BaseException) -> str:
    """For recovery.py: whether a restart cannot help, may cure the hardware's fault, or is worth one try."""
    if isinstance(error, Deadlock):
        return "stuck"
    if isinstance(error, JobError | KeyboardInterrupt) or out_of_memory(error):
        return "final"
    text = f"{type(error).__name__}: {error}"
    return "hardware" if re.search(HARDWARE, text) and "device-side assert" not in text else "error"


def out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__}: {error}".lower()
    return any(
        words in text for words in ("memoryerror", "out of memory", "outofmemory", "can't allocate memory")
    )
