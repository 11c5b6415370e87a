"""Put the failure of an unchanged script into words, and tell the first cause from what follows from it."""

import re
import signal
from dataclasses import replace

from multinode.cluster.ranks import Ranks
from multinode.cluster.script import waiting
from multinode.cluster.script.waiting import State
from multinode.cluster.watch import diagnosis
from multinode.cluster.watch.diagnosis import Failure

# What a rank raises when another has gone.
SYMPTOM = r"Connection (reset|closed)|Broken pipe|remote process exited|ncclRemoteError|Failed to recv"


def raised(trace: str, text: str, rank: int, ranks: Ranks, state: State) -> Failure:
    failure = diagnosis.explain_traceback(trace, text, rank, ranks, state.status, diagnosis.ADVICE)
    if "invalid device ordinal" not in text:
        return failure
    fix = (
        "Each rank must see all GPUs of its node: use --gpus-per-node, and no --gpus-per-task or --gpu-bind."
    )
    return replace(failure, kind="final", message=f"{failure.message}\n{fix}")


def exited(status: int, rank: int, ranks: Ranks, state: State) -> Failure:
    who = ranks.name([rank])
    if status > 0:
        cause = f"{who} exited with status {status} at {state.status}"
        return Failure("error", [rank], state.step, cause, f"{cause}.", status)
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    cause = f"{who} was killed by {name} at {state.status}"
    memory = f" Usually the node has run out of memory: {diagnosis.ADVICE['killed']}"
    message = f"{cause}.{memory if name == 'SIGKILL' else ''}"
    return Failure("killed", [rank], state.step, cause, message, 128 - status)


def frozen(rank: int, ranks: Ranks, state: State, seconds: float) -> Failure:
    cause = (
        f"{ranks.name([rank])} is frozen at {state.status}: its process has been stopped for {seconds:g} s"
    )
    return Failure("stuck", [rank], state.step, cause, f"{cause}.", hung=True)


def alone(rank: int, ranks: Ranks, uses_accelerate: bool) -> Failure:
    cause = f"{ranks.name([rank])} reached its first optimizer step with no process group"
    message = (
        f"{cause}, so the {len(ranks.hosts)} ranks would train separate copies and overwrite each other's "
        "files. Call torch.distributed.init_process_group() and wrap the model, or run one rank. If separate "
        "copies are meant, set MULTINODE_INDEPENDENT_RANKS=1."
    )
    if uses_accelerate:
        message += " On CPUs, accelerate makes a group only under ACCELERATE_USE_CPU=true or --use_cpu."
    return Failure("final", [rank], 0, cause, message, status=2)


def deadlock(states: dict[int, State], ranks: Ranks) -> Failure:
    cause = "the ranks wait for each other in collectives that do not match"
    message = (
        f"where each rank is:\n{waiting.describe(states, ranks)}\nmultinode: {cause}. Every rank must make "
        "the same calls in the same order. Look for one under `if rank == 0:`, or for unequal batch counts."
    )
    step = max(state.step for state in states.values())
    return Failure("error", waiting.odd_ones(states), step, cause, message, hung=True)


def is_symptom(failure: Failure) -> bool:
    return failure.kind == "hardware" and bool(re.search(SYMPTOM, failure.message))


def first_cause(failures: list[Failure], states: dict[int, State], ranks: Ranks) -> Failure:
    """`failures` are in the order of their arrival."""
    first = min(failures, key=is_symptom)
    finished = [rank for rank, state in states.items() if state.exit_status == 0]
    if not is_symptom(first) or not finished:
        return first
    cause = f"{ranks.name(finished)} had finished, while {ranks.name(first.culprits)} still needed it"
    message = f"{first.message}\nmultinode: {cause}. Every rank must run the same number of batches."
    return replace(first, kind="error", culprits=finished, cause=cause, message=message)
