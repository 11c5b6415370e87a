"""When ranks wait for each other: say where each one is, and whether they provably wait for ever."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from multinode.cluster.ranks import Ranks
from multinode.cluster.watch.stacks import Status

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


@dataclass(frozen=True)
class State:
    """What is known of one rank's script."""

    step: int = 0  # calls of an optimizer's step()
    stack: str = ""
    debugging: bool = False
    still: int = 0  # seconds with the same stack and no new collective, or since the script has exited
    entered: dict[str, int] = field(default_factory=dict)  # the number of each group's last collective
    pending: list[list[Any]] = field(default_factory=list)
    handles_usr1: bool = False
    answers: bool = True
    joined: bool = False  # it has called multinode.join(), and so watches itself
    exit_status: int | None = None

    @property
    def status(self) -> Status:
        return Status(step=self.step, phase="training" if self.step else "starting")

    @property
    def collectives(self) -> list[Collective]:
        return [Collective(*entry) for entry in self.pending]

    @property
    def runs(self) -> bool:
        return self.exit_status is None

    @property
    def leaves(self) -> bool:
        """Whether it will enter no further collective."""
        return not self.runs or ("in destroy_process_group" in self.stack and not self.pending)

    @property
    def blocked(self) -> bool:
        """Whether the main thread is inside torch.distributed."""
        return "/torch/distributed/" in self.stack.rpartition("\n")[2]

    @property
    def waits(self) -> bool:
        """On a GPU a collective returns at once, and the rank then waits wherever it needs the result."""
        return self.runs and self.answers and (self.blocked or bool(self.pending))


def deadlock(states: dict[int, State], seconds: float) -> bool:
    """Whether every rank has waited so long, in collectives that can never complete."""
    # A rank that has just exited may have released the others, whose last reports are a few seconds old.
    if not all((state.waits or not state.runs) and state.still >= seconds for state in states.values()):
        return False
    staying = {rank: state for rank, state in states.items() if not state.leaves}
    if not staying or not all(state.pending for state in staying.values()):
        return False

    def absent(call: Collective) -> set[int]:
        return {rank for rank in call.members if states[rank].entered.get(call.group, 0) < call.number}

    calls = [call for state in staying.values() for call in state.collectives]
    kinds = {(call.group, call.number, str(call)) for call in calls}
    mismatched = len(kinds) > len({(call.group, call.number) for call in calls})
    abandoned = any(absent(call) - staying.keys() for call in calls)
    # A rank that is not blocked may be at work while its collective is under way, and enter the others later.
    in_a_circle = all(state.blocked for state in staying.values()) and all(map(absent, calls))
    return mismatched or abandoned or in_a_circle


def by_place(states: dict[int, State]) -> dict[str, list[int]]:
    """The ranks that are in each place, the largest group first."""
    groups: dict[str, list[int]] = {}
    for rank, state in sorted(states.items()):
        groups.setdefault(place(state), []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def place(state: State) -> str:
    if not state.runs:
        return f"exited with status {state.exit_status}"
    if not state.answers:
        return "not answering, as in a long call that holds Python's global lock"
    if state.pending:
        return f"waiting in {state.collectives[0]}\n{state.stack}"
    return f"{'waiting' if state.waits else 'not in a collective'}\n{state.stack}"


def odd_ones(states: dict[int, State]) -> list[int]:
    """Those that do not wait, or else those that wait elsewhere than most. There may be none."""
    if busy := [rank for rank, state in sorted(states.items()) if not state.waits]:
        return busy
    most, *others = by_place(states).values()
    return sorted(sum(others, [])) if others and len(others[0]) < len(most) else []


def describe(states: dict[int, State], ranks: Ranks) -> str:
    lines = [f"{ranks.name(group)}: {where}" for where, group in by_place(states).items()]
    if odd := odd_ones(states):
        lines.append(f"The odd {'ones are' if odd[1:] else 'one is'} {ranks.name(odd)}.")
    return "\n".join(lines)
