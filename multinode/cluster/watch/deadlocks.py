"""When ranks wait for each other: say where each one is, and whether they provably wait for ever."""

from collections.abc import Mapping
from typing import NamedTuple

from multinode.cluster.ranks import Ranks
from multinode.cluster.watch.state import State

States = Mapping[int, State]
SAME_SIZE = ("all_reduce", "broadcast")  # other collectives may take another size on each rank


class Collective(NamedTuple):
    group: str
    number: int  # its place in the group's order
    name: str
    sizes: list[list[int]]
    members: list[int]

    def __str__(self) -> str:
        sizes = f" of size {', '.join(map(str, self.sizes))}" if self.name in SAME_SIZE else ""
        return f"{self.name}{sizes}"


def calls_of(state: State) -> list[Collective]:
    return [Collective(*call) for call in state.pending] if state.in_library or not state.blocking else []


def waits(state: State) -> bool:
    """On a GPU a collective returns at once, and the rank then waits wherever it needs the result."""
    if not state.runs or not state.answers or state.frozen:
        return False
    return state.in_library or (bool(calls_of(state)) and (state.spinning or "wait(" in state.stack[-200:]))


def is_proven(states: States, seconds: float) -> bool:
    """Whether the main thread of every remaining rank has waited `seconds` in a provable deadlock."""
    # A rank that has just exited may have released the others, whose last reports are a few seconds old.
    if not all((waits(state) or not state.runs) and state.still >= seconds for state in states.values()):
        return False
    staying = {
        rank: state
        for rank, state in states.items()
        if state.runs and (calls_of(state) or "in destroy_process_group" not in state.stack)
    }
    if not staying or not all(map(calls_of, staying.values())):
        return False

    calls = {(c.group, c.number, str(c)): c for state in staying.values() for c in calls_of(state)}
    absent = [
        {rank for rank in call.members if states[rank].entered.get(call.group, 0) < call.number}
        for call in calls.values()
    ]
    mismatched = len(calls) > len({(group, number) for group, number, _ in calls})
    abandoned = any(ranks - staying.keys() for ranks in absent)
    # A rank in its own code may be at work while its collective is under way, and enter the others later.
    in_a_circle = all(state.in_library for state in staying.values()) and all(absent)
    return mismatched or abandoned or in_a_circle


def by_place(states: States) -> dict[str, list[int]]:
    """The ranks that are in each place, the largest group first."""
    groups: dict[str, list[int]] = {}
    for rank, state in sorted(states.items()):
        groups.setdefault(place(state), []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def place(state: State) -> str:
    if not state.runs:
        return f"exited with status {state.exit_status}"
    if state.frozen:
        return "stopped by a signal"
    if not state.answers:
        return "not answering, as in a long call that holds Python's global lock"
    if waits(state) and (calls := calls_of(state)):
        return f"waiting in {calls[0]}\n{state.stack}"
    return f"{'waiting' if waits(state) else 'not in a collective'}\n{state.stack}"


def odd_ones(states: States) -> list[int]:
    """The ranks that are not waiting, or else those that wait in another place than most, if any."""
    if busy := [rank for rank, state in sorted(states.items()) if not waits(state)]:
        return busy
    most, *others = by_place(states).values()
    return sorted(sum(others, [])) if others and len(others[0]) < len(most) else []


def describe(states: States, ranks: Ranks) -> str:
    lines = [f"{ranks.name(group)}: {where}" for where, group in by_place(states).items()]
    if odd := odd_ones(states):
        lines.append(f"The odd {'ones are' if odd[1:] else 'one is'} {ranks.name(odd)}.")
    return "\n".join(lines)
