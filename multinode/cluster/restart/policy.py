"""The restart policy: a pure function from a failure and the job's history to what happens next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from multinode.cluster.watch.diagnosis import Failure

History = Sequence[dict[str, Any]]  # the job's entries in restarts.jsonl, one for each restart or requeue


class Facts(NamedTuple):
    max_restarts: int
    nodes: Sequence[str]  # the node of each rank
    saved: float = 0  # the step of the newest checkpoint, or its time if the script tells us no step
    counts_steps: bool = False  # whether a step has the same number after a restart
    # Whether the ranks were resuming, and there is a checkpoint older than the one they loaded.
    has_older: bool = False
    allocated: Sequence[str] = ()  # the job's nodes, if the ranks can be moved among them
    unreachable: Sequence[str] = ()
    global_batch_size: int = 0  # 0 unless the run can continue with fewer ranks
    can_requeue: bool = False


class Decision(NamedTuple):
    action: str  # "stop", "restart" or "requeue"
    words: str = ""  # for the user: why the job stops, or how it continues
    # For a restart, the nodes to use if any were left out; for a requeue, the nodes to exclude.
    nodes: Sequence[str] = ()
    entry: dict[str, Any] = {}  # for the history


def fruitless(history: History) -> int:
    """How many times the job has been started again since its last new checkpoint."""
    return len(history) - max((place for place, entry in enumerate(history) if entry["progress"]), default=0)


def decide(failure: Failure, history: History, facts: Facts) -> Decision:
    if not facts.max_restarts or failure.kind == "final":
        return Decision("stop")
    blamed = sorted({facts.nodes[rank] for rank in failure.culprits}) if failure.blames_node else []
    left_out = [node for entry in history for node in entry.get("left_out", [])]
    entry: dict[str, Any] = {"kind": failure.kind, "cause": failure.cause, "step": failure.step}
    entry |= {"hosts": blamed, "from_step": facts.saved, "left_out": []}
    entry["progress"] = not history or history[-1]["from_step"] != facts.saved
    entry["unloadable"] = facts.has_older and failure.kind == "error" and not failure.step

    if failure.kind == "error" and not entry["unloadable"]:
        key = "step" if facts.counts_steps else "from_step"
        errors = [old for old in history if old.get("kind") == "error" and not old["unloadable"]]
        if any(old[key] == entry[key] for old in errors):
            return Decision(
                "stop", f"the error came again at step {failure.step}, so the job does not restart."
            )
        if failure.step <= 1:
            return Decision("stop")
    if fruitless([*history, entry]) > facts.max_restarts:
        limit = f"--max_restarts={facts.max_restarts}"
        return Decision("stop", f"giving up: {limit} is used up, with no new checkpoint in between.")

    nodes, words = list(dict.fromkeys(facts.nodes)), "on the same nodes"
    again = [node for node in blamed if any(node in old["hosts"] for old in history)]
    if len(facts.allocated) > 1 and (bad := list(facts.unreachable) or again):
        spares = [node for node in facts.allocated if node not in nodes + left_out]
        nodes, words = without(bad, spares, facts)
        entry["left_out"] = bad
    if not nodes:
        return Decision("requeue", words, left_out + entry["left_out"], entry | {"action": "requeued"})
    return Decision(
        "restart", words, nodes if left_out + entry["left_out"] else [], entry | {"action": words}
    )


def without(bad: list[str], spares: list[str], facts: Facts) -> tuple[list[str], str]:
    """The nodes to continue on, and a phrase that describes them. No nodes means: requeue the job."""
    ranks, names = [node for node in facts.nodes if node not in bad], ", ".join(bad)
    good = list(dict.fromkeys(ranks))
    if len(spares) >= len(bad):
        return good + spares[: len(bad)], f"with {', '.join(spares[: len(bad)])} in place of {names}"
    if ranks and facts.global_batch_size and facts.global_batch_size % len(ranks) == 0:
        return good, f"without {names}"
    if facts.can_requeue:
        return [], f"with {names} excluded"
    same = list(dict.fromkeys(facts.nodes))
    return same, f"on the same nodes, since it can neither do without {names} nor requeue"
