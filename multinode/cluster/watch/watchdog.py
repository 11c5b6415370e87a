"""The watchdog. A thread in each rank sends rank 0 a heartbeat, and rank 0 answers.

It uses the roll call's own sockets, so it still works when NCCL or gloo hangs. Whatever ends a job
badly comes through here, which is how the cause is printed once and every rank leaves.
"""

import contextlib
import faulthandler
import os
import queue
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from multinode.cluster import handoff, signals, slurm
from multinode.cluster.link import Message
from multinode.cluster.pulse import Pulse
from multinode.cluster.start.rendezvous import Rendezvous
from multinode.cluster.watch import diagnosis, forks, stacks
from multinode.cluster.watch.diagnosis import Advice, Failure
from multinode.cluster.watch.stacks import Status
from multinode.console import complain

SLOW_WORK = 2 * 3600  # seconds allowed for importing, preparing, compiling, saving or loading


class Watchdog:
    def __init__(self, rendezvous: Rendezvous, timeout: float, restartable: bool, advice: Advice) -> None:
        """A job is `restartable` if a supervisor may start its ranks again."""
        self.rendezvous, self.timeout, self.restartable = rendezvous, timeout, restartable
        self.rank, self.ranks, self.links = rendezvous.rank, rendezvous.ranks, rendezvous.links
        self.advice, self.epilogue = diagnosis.ADVICE | advice, ""
        self.interval = min(1.0, timeout / 4)
        self.status = Status()
        self.statuses = {rank: Status() for rank in [self.rank, *self.links]}
        # Times are by this thread's own clock, which stands still while the whole job is suspended.
        self.now = self.last_progress = self.last_excuse = self.last_notice = self.last_in_step = 0.0
        self.last_heartbeat = dict.fromkeys(self.links, 0.0)
        self.last_pulse = dict.fromkeys(self.links, 0.0)
        self.with_pulse: dict[int, bool] = {}  # by rank, whether its last heartbeat said that it has one
        self.pulse = Pulse([link.fileno() for link in self.links.values()]) if self.links else None
        self.failure: Failure | None = None  # the first exception that is ready to end the job
        self.errors: dict[int, Failure] = {}  # by rank; such a rank may still be completing a save
        self.finished: set[int] = set()
        self.lost: list[int] = []  # the ranks whose link has closed
        self.done, self.released = threading.Event(), threading.Event()
        self.announcements: queue.SimpleQueue[Any] = queue.SimpleQueue()  # what rank 0 gave to announce()
        self.failure_callbacks: list[Callable[[Failure], None]] = []
        self.unfinished_work: list[Callable[[float], None]] = []
        self.catch_exceptions()
        # Without this, a crash in C code leaves nothing that tells it from a kill for lack of memory.
        faulthandler.enable(2, all_threads=False)
        self.thread = threading.Thread(target=self.watch, name="watchdog", daemon=True)
        self.thread.start()
        forks.watch(
            timeout, lambda: self.fail(diagnosis.deadlocked_fork(self.rank, self.ranks, self.status, timeout))
        )

    def catch_exceptions(self) -> None:
        sys.excepthook = lambda kind, error, trace: self.fail(error)

    def mark(self, phase: str, step: int | None = None, slow: bool = False) -> None:
        before = self.status
        self.status = Status(
            before.marks + 1, before.step if step is None else step, phase, slow, before.watched
        )

    def allow_slow_work(self) -> None:
        self.status = replace(self.status, slow=True)

    def expect_progress(self, watched: bool) -> None:
        self.status = replace(self.status, watched=watched)

    def on_failure(self, callback: Callable[[Failure], None]) -> None:
        """It gets a few seconds, on every rank that is still alive."""
        self.failure_callbacks.append(callback)

    def complete_before_failing(self, wait: Callable[[float], None]) -> None:
        """`wait` is given a number of seconds in which to finish work of the background, such as a save."""
        self.unfinished_work.append(wait)

    def end_failures_with(self, epilogue: str) -> None:
        self.epilogue = f"\n{epilogue}"
        if self.rank == 0 and self.restartable:  # only the supervisor knows whether the job really ends
            handoff.write_for_supervisor(epilogue=epilogue)

    def add_advice(self, kind: str, sentence: str) -> None:
        self.advice[kind] += f" {sentence}"

    def announce(self, value: int | str) -> Any:
        """Give all ranks rank 0's value, before there is a process group to carry it."""
        if self.rank:
            return self.announcements.get()
        self.send(announced=value)
        return value

    def send(self, **message: Any) -> None:
        """From rank 0 to all others, or from another rank to rank 0."""
        for link in self.links.values():
            link.send(**message)

    def fail(self, error: BaseException) -> NoReturn:
        """End the job everywhere. This rank stays up meanwhile, so the others have no cause to complain."""
        failure = diagnosis.explain(error, self.rank, self.ranks, self.status, self.advice)
        self.send(error=vars(failure))  # at once, since NCCL may abort this process after an error on the GPU
        self.complete_work()
        if self.rank == 0:
            self.failure = self.failure or failure
        else:
            self.send(failed=True)
        self.thread.join(10)
        complain(failure.message)  # rank 0 did not answer
        signals.exit_now(failure.status)

    def complete_work(self) -> None:
        self.allow_slow_work()
        for wait in self.unfinished_work:
            wait(self.timeout)

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Wait until every rank has finished its work, and then stop watching."""
        self.done.set()
        if self.rank:
            self.send(finished=True)
        self.thread.join(timeout)
        sys.excepthook = sys.__excepthook__

    def watch(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, link in self.links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        last, last_beat, failed_at = time.monotonic(), -self.interval, None
        while True:
            ready = [key.data for key, _ in selector.select(0.1)]
            self.now += min(time.monotonic() - last, 1.0)
            last = time.monotonic()
            self.lost = [rank for rank in ready if not self.links[rank].read()]
            self.last_pulse |= dict.fromkeys(ready, self.now)
            for rank, link in self.links.items():
                while link.inbox:
                    self.handle(rank, link.inbox.pop(0))
            if self.rank == 0 and self.done.is_set() and self.finished == self.links.keys():
                self.released.set()
                self.send(released=True)
            if self.released.is_set():
                if self.pulse:
                    self.pulse.stop()
                return
            if self.lost:
                self.end(self.explain_loss())
            if self.failure:
                # Wait 0.2 s before reporting. If another rank has crashed, this error is only a symptom.
                failed_at = failed_at or self.now
                if not self.links or self.now > failed_at + 0.2:
                    self.end(self.failure)
            elif self.now - last_beat >= self.interval:
                last_beat = self.now
                self.beat()

    def explain_loss(self) -> Failure:
        """A rank that has told of an error and then died has died of that error."""
        rank = self.lost[0]
        return self.errors.get(rank) or diagnosis.dead(
            self.lost, self.ranks, self.statuses[rank], self.advice
        )

    def handle(self, rank: int, message: Message) -> None:
        self.last_heartbeat[rank] = self.now
        if "beat" in message:
            self.record(rank, Status(**message["beat"]))
            self.with_pulse[rank] = message["pulse"]
        elif "error" in message:
            self.errors.setdefault(rank, Failure(**message["error"]))
        elif "failed" in message:
            self.failure = self.failure or self.errors[rank]
        elif "announced" in message:
            self.announcements.put(message["announced"])
        elif "finished" in message:
            self.finished.add(rank)
        elif "released" in message:
            self.released.set()
        elif "end" in message:
            failure = Failure(**message["end"])
            own_terminal = self.rendezvous.place.launcher in ("environment", "nodes")
            if own_terminal and self.ranks.is_first_on_its_node(self.rank):
                complain(failure.message)
            self.leave(failure, reports=False)

    def record(self, rank: int, status: Status) -> None:
        if status.marks != self.statuses[rank].marks or status.debugging or not status.watched:
            self.last_progress = self.last_notice = self.last_excuse = self.now
        if status.slow and rank not in self.finished:
            self.last_excuse = self.now
        self.statuses[rank] = status

    def beat(self) -> None:
        still = self.status.marks == self.statuses[self.rank].marks
        status = stacks.observe(self.status, with_stack=still)
        self.record(self.rank, status)
        if self.pulse:
            self.send(
                beat=vars(status if self.rank else replace(status, stack="")), pulse=self.pulse.is_running()
            )
        self.check_silence()
        if self.rank == 0:
            self.check_progress()

    def check_silence(self) -> None:
        pulses = {rank: heard for rank, heard in self.last_pulse.items() if self.with_pulse.get(rank)}
        # TCP gets over a short break in the network by itself, which costs less than a restart.
        patience = min(self.timeout, max(10, self.timeout / 10))
        for last_heard, limit in (pulses, patience), (self.last_heartbeat, self.timeout):
            if self.now - min(last_heard.values(), default=self.now) > limit:
                # Once one rank times out, also name those that have been silent for most of that time.
                quiet = [rank for rank, heard in last_heard.items() if self.now - heard > 0.6 * limit]
                is_alive = self.now - self.last_pulse[quiet[0]] < 0.6 * limit
                explain = diagnosis.holding_the_lock if is_alive else diagnosis.silent
                self.end(explain(quiet, self.ranks, self.statuses[quiet[0]], limit))

    def check_progress(self) -> None:
        saving = diagnosis.saving_alone(self.statuses, self.finished)
        if not saving:
            self.last_in_step = self.now
        elif self.now - self.last_in_step > self.timeout - 2 * self.interval:  # before any rank is blamed
            self.end(diagnosis.lone_save(saving, self.ranks, self.statuses, self.finished))
        for since, limit in (
            (self.last_excuse, self.timeout),
            (self.last_progress, max(SLOW_WORK, self.timeout)),
        ):
            if self.now - since > limit + 2 * self.interval:
                self.end(diagnosis.stuck(self.statuses, self.ranks, limit, self.advice))
        slow = [status for status in self.statuses.values() if status.slow]
        if slow and self.now - self.last_notice > max(self.timeout, 60):
            self.last_notice = self.now
            print(f"Still {slow[0].phase} after {self.now - self.last_progress:.0f} s.", flush=True)

    def end(self, failure: Failure) -> NoReturn:
        # Without rank 0, one rank reports for each node, since it cannot know who else is alive.
        reports = self.rank <= 1 or self.ranks.is_first_on_its_node(self.rank)
        if reports:
            ends = failure.kind == "final" or not self.restartable
            complain(failure.message + (self.epilogue if ends else ""))
        else:
            time.sleep(1)  # a launcher may kill the rank that reports as soon as one rank has left
        if self.rank == 0:
            self.send(end=vars(failure))
        self.leave(failure, reports)

    def leave(self, failure: Failure, reports: bool) -> NoReturn:
        gone = failure.culprits if failure.kind in ("killed", "silent") else []
        for callback in self.failure_callbacks:
            briefly(callback, failure)
        # The other ranks should learn the cause first. And if scancel is killing all, none should report.
        if gone:
            time.sleep(0.5)
        if reports:
            briefly(lambda told: handoff.write_for_supervisor(f"failure_{self.rank}", **vars(told)), failure)
        self.end_frozen(gone)
        signals.exit_now(failure.status)

    def end_frozen(self, gone: list[int]) -> None:
        """A frozen rank cannot leave by itself. The other ranks of its node end it, or Slurm does."""
        hosts = self.ranks.hosts
        for rank in gone:
            if hosts[rank] == hosts[self.rank]:
                signals.kill_children(self.rendezvous.members[rank]["pid"])
                with contextlib.suppress(OSError):
                    os.kill(self.rendezvous.members[rank]["pid"], signal.SIGKILL)
        survivors = [rank for rank in range(len(hosts)) if rank not in gone]
        alone = {hosts[rank] for rank in gone} - {hosts[rank] for rank in survivors}
        if alone and self.rendezvous.place.launcher == "srun" and self.rank == survivors[0]:
            silent = [self.links[rank] for rank in gone if rank in self.links and rank not in self.lost]
            if silent:  # for a rank that died with its node, srun must wait: Slurm will requeue the job
                slurm.end_step(cut_off=any(link.cut for link in silent) and not self.restartable)


def briefly(work: Callable[[Failure], None], failure: Failure) -> None:
    """In a thread, since a stuck GPU or disk must not keep a failed job alive."""
    thread = threading.Thread(target=work, args=[failure], daemon=True)
    thread.start()
    thread.join(5)
