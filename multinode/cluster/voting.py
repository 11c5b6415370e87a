"""How the ranks agree to stop at the same step, though a signal reaches each at its own moment."""

import contextlib
import secrets

from multinode.cluster import signals
from multinode.cluster.group import Group, PendingSum
from multinode.cluster.restart.clock import Clock
from multinode.cluster.step_end import Vote


class Voting:
    """The ranks vote as a step begins, and read the result at its end. So the vote makes nobody wait."""

    def __init__(self, group: Group, clock: Clock | None) -> None:
        """Only rank 0 has a clock."""
        self.group, self.clock = group, clock
        self.agreed = Vote()
        self.pending: PendingSum | None = None

    def vote(self) -> None:
        """All ranks call this together."""
        self.result()
        late, save_due = self.clock.read() if self.clock else (False, False)
        reason = signals.reason()
        self.pending = self.group.start_sum(reason == "stop", reason == "requeue", late, save_due)

    def result(self) -> Vote:
        """The result of the last vote. This is not a collective, so a single rank may call it."""
        if self.pending:
            (stops, requeues, late, save_due), self.pending = self.pending.read(), None
            late = self.agreed.late or late > 0
            reason = "requeue" if requeues or late else None
            self.agreed = Vote("stop" if stops else reason, bool(late), save_due > 0)
        return self.agreed


class LateSignals:
    """Lets a signal that came after the vote end the same step, which matters if a step is a whole epoch.

    A second vote would hang a script that asks on one rank only. So each step has a key in the process
    group's store, and the first write to that key decides. A rank writes the key when it gets a signal, or
    when it asks whether to stop.
    """

    def __init__(self, group: Group) -> None:
        self.rank, self.store = group.rank, group.open().get_group_store()
        # A token that marks our writes, since any user of the cluster can write to the store.
        self.proof = group.once(secrets.token_hex)
        self.steps = self.settled = 0  # counters and not step numbers, which two loops may repeat
        self.reason: str | None = None

    def begin_step(self) -> None:
        self.steps += 1

    def report(self) -> None:
        """Tell the other ranks about a signal. The signal handler calls this."""
        with contextlib.suppress(RuntimeError):  # if rank 0 is gone, the watchdog says so
            self.write()

    def settle(self) -> str | None:
        """Why this step is the last, if it is. Call it only once the step's vote is complete."""
        if self.settled < self.steps and not self.reason:
            proof, _, reason = self.write().partition(" ")
            self.settled, self.reason = self.steps, reason if proof == self.proof else None
            if self.rank == 0:  # all ranks have voted in this step, so none needs the previous step's key
                self.store.delete_key(f"{self.proof[:8]}/{self.steps - 1}")
        return self.reason

    def write(self) -> str:
        value = f"{self.proof} {reason}" if (reason := signals.reason()) else "go on"
        return self.store.compare_set(f"{self.proof[:8]}/{self.steps}", "", value).decode(errors="replace")
