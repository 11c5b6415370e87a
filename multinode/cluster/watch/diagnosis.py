"""Put a failure into words: which rank, on which host, why, and what to change."""

import re
import traceback
from dataclasses import dataclass, replace

from multinode.cluster.ranks import Ranks
from multinode.cluster.watch.stacks import Status, is_users
from multinode.errors import Deadlock, JobError

Advice = dict[str, str]

WAITING_TO_SAVE = "waiting for the other ranks to save"  # a phase
HARDWARE = r"CUDA error|HIP error|AcceleratorError|CUBLAS_STATUS|CUDNN_STATUS|\bECC\b|NCCL|gloo/transport"
HARDWARE += r"|Dist(Backend|Network|Store)Error|HorovodInternalError|Connection\w*Error"
HARDWARE += r"|Connection (reset|closed)|Stale file handle|Input/output error"
# What to do about each kind of failure. A script may put it in terms of its own flags.
ADVICE = {
    "killed": "try fewer loader workers, smaller batches, or more --mem.",
    "slow": "If that work is healthy but slow, call job.mark(name, slow=True) before it.",
    "memory": "Out of memory. Try smaller batches, activation checkpointing or sharding.",
    "unused": "Some parameters got no gradient. Freeze them, or give DDP find_unused_parameters=True.",
    "branches": "If the model takes different branches on different ranks, their collectives do not match.",
}


@dataclass(frozen=True)
class Failure:
    kind: str  # killed, silent or stuck; or for an exception, what kind_of() says
    culprits: list[int]
    step: int
    cause: str  # one sentence, for the run's log of restarts
    message: str  # with the stack and the advice
    status: int = 1
    hung: bool = False


def dead(lost: list[int], ranks: Ranks, last: Status, advice: Advice) -> Failure:
    cause = f"{ranks.name(lost[:1])} died without a word, last heard at {last}"
    message = (
        f"{cause}. It crashed or was killed. Usually the kernel has killed it because the node ran out of "
        f"memory: {advice['killed']}{branches(last, advice)}"
    )
    return Failure("killed", lost, last.step, cause, message)


def silent(quiet: list[int], ranks: Ranks, last: Status, timeout: float) -> Failure:
    cause = (
        f"{ranks.name(quiet)} stopped answering for {timeout:g} s, last heard at {last}: frozen, or cut off "
        "from the network"
    )
    fix = f"If it happens again, submit with --exclude={ranks.slurm_nodes[quiet[0]]} and report the node."
    return Failure("silent", quiet, last.step, cause, f"{cause}. {fix}", hung=True)


def holding_the_lock(quiet: list[int], ranks: Ranks, last: Status, timeout: float) -> Failure:
    cause = (
        f"{ranks.name(quiet)} stopped answering for {timeout:g} s, last heard at {last}: it is in a call "
        "that holds Python's global lock"
    )
    fix = "If that call is healthy but slow, raise the timeout."
    return Failure("silent", quiet, last.step, cause, f"{cause}. {fix}", hung=True)


def deadlocked_fork(rank: int, ranks: Ranks, status: Status, timeout: float) -> Deadlock:
    return Deadlock(
        f"{ranks.name([rank])} forked a process at {status}, and it did not start within {timeout:g} s. "
        "Before 3.11.10, Python can deadlock a loader worker like this (CPython issue 112275). If it "
        "happens often, use a later Python."
    )


def stuck(statuses: dict[int, Status], ranks: Ranks, seconds: float, advice: Advice) -> Failure:
    """Its culprits are the ranks that the others wait for."""
    least = min(status.marks for status in statuses.values())
    behind = [rank for rank, status in statuses.items() if status.marks == least]
    # Ranks may call mark() unequally often, so a rank that is outside any collective is blamed first.
    busy = [rank for rank, status in statuses.items() if not status.waiting]
    culprits = [rank for rank in behind if rank in busy] or busy or behind
    status, fix = statuses[culprits[0]], advice["slow"]
    if all(other.waiting and other.marks == least for other in statuses.values()):
        fix = "All ranks wait for each other, which points at the network: run `srun multinode doctor`."
    if all(other.waiting for other in statuses.values()):
        fix += branches(status, advice)
    cause = f"{ranks.name(culprits)} made no progress for {seconds:g} s, stuck at {status}"
    message = f"stack of rank {culprits[0]}:\n{status.stack}\nmultinode: {cause}. {fix}"
    return Failure(
        "stuck", culprits if len(culprits) < len(statuses) else [], status.step, cause, message, hung=True
    )


def saving_alone(statuses: dict[int, Status], finished: set[int]) -> list[int]:
    """The ranks that wait to save, if all the others wait elsewhere, have moved on or have finished."""
    saving = [rank for rank, status in statuses.items() if status.phase == WAITING_TO_SAVE]
    others = [rank for rank in statuses if rank not in saving]
    if saving and others:
        step = statuses[saving[0]].step
        if all(rank in finished or statuses[rank].waiting or statuses[rank].step > step for rank in others):
            return saving
    return []


def lone_save(saving: list[int], ranks: Ranks, statuses: dict[int, Status], finished: set[int]) -> Failure:
    step = statuses[saving[0]].step
    cause = f"only {ranks.name(saving)} called checkpoints.save() at step {step}"
    fix = "Each rank writes a part of a checkpoint, so all must call it, and not only under `if rank == 0:`."
    behind = [
        rank for rank, status in statuses.items() if rank not in [*saving, *finished] and status.step <= step
    ]
    if not behind:
        return Failure("final", [], step, cause, f"{cause}. {fix}", hung=True)
    # These may be on their way to the save, and hang on a faulty GPU or link, which a restart can cure.
    cause += f", while {ranks.name(behind)} waited at {statuses[behind[0]]}"
    message = f"stack of rank {behind[0]}:\n{statuses[behind[0]].stack}\nmultinode: {cause}. {fix}"
    return Failure("stuck", behind, step, cause, message, hung=True)


def branches(status: Status, advice: Advice) -> str:
    return f" {advice['branches']}" if status.phase in ("forward", "backward", "optimizer") else ""


def explain(error: BaseException, rank: int, ranks: Ranks, status: Status, advice: Advice) -> Failure:
    if isinstance(error, JobError):
        return Failure(
            kind_of(error), [rank], status.step, first_sentence(str(error)), str(error), error.status
        )
    trace, text = "".join(traceback.format_exception(error)), "".join(traceback.format_exception_only(error))
    return replace(explain_traceback(trace, text, rank, ranks, status, advice), kind=kind_of(error))


def explain_traceback(
    trace: str, text: str, rank: int, ranks: Ranks, status: Status, advice: Advice
) -> Failure:
    """`trace` is all that Python would print of an exception, and `text` the part after the stack."""
    text, kind = text.strip(), kind_of_text(text)
    trace = trace.strip().removesuffix(text)
    if worker := re.search(r"Original Traceback.*?\n((?: .*\n)+)(.*)", text + "\n"):
        # torch raises a loader worker's exception again in the rank, with the real traceback as its text.
        trace, text = f"{trace}{text[: worker.start(2)]}", text[worker.start(2) :]
    places = re.findall(r'^  File "(.*)", line (\d+)', trace, re.MULTILINE)
    own = [f", in {file}:{line}" for file, line in places if is_users(file)]
    where = f"{ranks.name([rank])} failed at {status}{own[-1] if own else ''}"
    message = f"traceback of {ranks.name([rank])}:\n{trace}multinode: {where}: {text}"
    if out_of_memory(text):
        message += f"\n{advice['memory']}"
    if "Expected to have finished reduction" in text:
        message += f"\n{advice['unused']}"
    return Failure(kind, [rank], status.step, f"{where}: {first_sentence(text)}", message)


def first_sentence(text: str) -> str:
    return text.partition("\n")[0].partition(". ")[0]


def kind_of(error: BaseException) -> str:
    """Whether a restart cannot help, may cure the hardware's fault, or is worth one try."""
    if isinstance(error, Deadlock):
        return "stuck"
    if isinstance(error, JobError | KeyboardInterrupt):
        return "final"
    return kind_of_text(f"{type(error).__name__}: {error}")


def kind_of_text(text: str) -> str:
    if out_of_memory(text):
        return "final"
    return "hardware" if re.search(HARDWARE, text) and "device-side assert" not in text else "error"


def out_of_memory(text: str) -> bool:
    return bool(re.search("memoryerror|out of memory|outofmemory|can't allocate memory", text.lower()))
