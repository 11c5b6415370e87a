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

from multinode.cluster import diagnosis, forks, restarts, signals, slurm
from multinode.cluster.diagnosis import Status
from multinode.cluster.link import Message
from multinode.cluster.rendezvous import Rendezvous, say

SLOW_WORK = 2 * 3600  # seconds allowed for importing, preparing, compiling, saving or loading


class Watchdog:
    def __init__(self, rendezvous: Rendezvous, timeout: float) -> None:
        self.rendezvous, self.timeout = rendezvous, timeout
        self.rank, self.links = rendezvous.rank, rendezvous.links
        self.hosts = [member["host"] for member in rendezvous.members]
        self.interval = min(1.0, timeout / 4)
        self.status = Status()
        self.epilogue = ""  # printed after any failure: the command that continues the run
        self.on_hang: Callable[[], None] | None = None  # saves evidence before a hung job is ended
        self.on_failure: Callable[[str], None] = lambda cause: None  # lets rank 0 note it in the run folder
        self.restarts = False  # whether a supervisor may start the ranks again
        self.report: Message = {}  # for that supervisor, if this rank is one that reports
        self.before_failing: Callable[[float], None] = lambda seconds: None  # waits for a save to end
        self.advice: dict[str, str] = {}  # for kinds of failure, in terms of the script's own flags
        self.failure: Message | None = None
        self.done, self.released = threading.Event(), threading.Event()
        self.statuses = {rank: Status() for rank in [self.rank, *self.links]}
        # Times are by this thread's own clock, which stands still while the whole job is suspended.
        self.now = self.moved = self.excused = self.noticed = 0.0
        self.heard = dict.fromkeys(self.links, 0.0)
        self.finished: set[int] = set()
        self.lost: list[int] = []  # the ranks whose link has closed
        self.announcements: queue.SimpleQueue[Any] = queue.SimpleQueue()  # what rank 0 gave to announce()
        self.catch_exceptions()
        # Without this, a crash in C code leaves nothing that tells it from a kill for lack of memory.
        faulthandler.enable(2, all_threads=False)
        self.thread = threading.Thread(target=self.watch, name="watchdog", daemon=True)
        self.thread.start()
        forks.watch(
            timeout, lambda: self.fail(diagnosis.deadlocked_fork(self.rank, self.hosts, self.status, timeout))
        )

    def catch_exceptions(self) -> None:
        sys.excepthook = lambda kind, error, trace: self.fail(error)

    def mark(self, phase: str, step: int | None = None, slow: bool = False) -> None:
        self.status = Status(self.status.marks + 1, self.status.step if step is None else step, phase, slow)

    def announce(self, value: int | str) -> None:
        """On rank 0: tell the other ranks something, before there is a process group to carry it."""
        for link in self.links.values():
            link.send(announced=value)

    def fail(self, error: BaseException) -> NoReturn:
        """End the job everywhere. This rank stays up meanwhile, so the others have no cause to complain."""
        who = diagnosis.name([self.rank], self.hosts)
        status, message = diagnosis.explain(error, who, self.status, self.advice)
        self.status = replace(self.status, slow=True)
        self.before_failing(self.timeout)
        failure = {"failed": status, "message": message, "kind": diagnosis.kind_of(error), "rank": self.rank}
        failure["step"] = self.status.step
        if self.rank == 0:
            self.failure = self.failure or failure
        else:
            self.links[0].send(**failure)
        self.thread.join(10)
        say(message)  # rank 0 did not answer
        signals.exit_now(status)

    def wait_for_all(self, timeout: float | None = None) -> None:
        """Wait until every rank has finished its work, and then stop watching."""
        self.done.set()
        if self.rank:
            self.links[0].send(finished=True)
        self.thread.join(timeout)
        sys.excepthook = sys.__excepthook__
        if timeout is None:
            signals.limit_shutdown(20)  # all is saved, so a library that hangs must not keep the GPUs billed

    def watch(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, link in self.links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        last, beaten = time.monotonic(), -self.interval
        while True:
            ready = [key.data for key, _ in selector.select(0.1)]
            self.now += min(time.monotonic() - last, 1.0)
            last = time.monotonic()
            self.lost = lost = [rank for rank in ready if not self.links[rank].read()]
            for rank, link in self.links.items():
                while link.inbox:
                    self.handle(rank, link.inbox.pop(0))
            if self.rank == 0 and self.done.is_set() and self.finished == self.links.keys():
                self.released.set()
                for link in self.links.values():
                    link.send(released=True)
            if self.released.is_set():
                return
            if lost:
                message = diagnosis.dead(lost[0], self.hosts, self.statuses[lost[0]], self.advice)
                self.end("killed", message, lost)
            # Wait 0.2 s before reporting. If another rank has crashed, this error is only a symptom.
            if failure := self.failure:
                if self.now > failure.setdefault("due", self.now + (0.2 if self.links else 0)):
                    self.end(failure["kind"], failure["message"], [failure["rank"]], failure["failed"])
            elif self.now - beaten >= self.interval:
                beaten = self.now
                self.beat()

    def handle(self, rank: int, message: Message) -> None:
        self.heard[rank] = self.now
        if "beat" in message:
            self.record(rank, Status(**message["beat"]))
        elif "failed" in message:
            self.failure = self.failure or message
        elif "announced" in message:
            self.announcements.put(message["announced"])
        elif "finished" in message:
            self.finished.add(rank)
        elif "released" in message:
            self.released.set()
        elif "end" in message:
            own_terminal = self.rendezvous.place.launcher in ("environment", "nodes")
            if own_terminal and self.hosts.index(self.hosts[self.rank]) == self.rank:
                say(message["message"])
            self.leave(message["end"], message["culprits"], message["hung"])

    def record(self, rank: int, status: Status) -> None:
        if status.marks != self.statuses[rank].marks or status.debugging:
            self.moved = self.noticed = self.excused = self.now
        if status.slow and rank not in self.finished:
            self.excused = self.now
        self.statuses[rank] = status

    def beat(self) -> None:
        still = self.status.marks == self.statuses[self.rank].marks
        status = diagnosis.observe(self.status, with_stack=still)
        self.record(self.rank, status)
        for link in self.links.values():
            link.send(beat=vars(status if self.rank else replace(status, stack="")))
        # Once one rank times out, also name those that have been silent for most of the timeout.
        if any(self.now - heard > self.timeout for heard in self.heard.values()):
            quiet = [rank for rank, heard in self.heard.items() if self.now - heard > self.timeout * 0.6]
            self.end(
                "silent", diagnosis.silent(quiet, self.hosts, self.statuses[quiet[0]], self.timeout), quiet
            )
        if self.rank:
            return
        limit = max(SLOW_WORK, self.timeout)
        if self.now - self.excused > self.timeout + 2 * self.interval:
            self.end("stuck", *diagnosis.stuck(self.statuses, self.hosts, self.timeout, self.advice))
        if self.now - self.moved > limit + 2 * self.interval:
            self.end("stuck", *diagnosis.stuck(self.statuses, self.hosts, limit, self.advice))
        slow = [rank for rank, other in self.statuses.items() if other.slow]
        if slow and self.now - self.noticed > max(self.timeout, 60):
            self.noticed = self.now
            print(f"Still {self.statuses[slow[0]].phase} after {self.now - self.moved:.0f} s.", flush=True)

    def end(self, kind: str, message: str, blamed: list[int], status: int = 1) -> NoReturn:
        hung, culprits = kind in ("silent", "stuck"), blamed if kind in ("killed", "silent") else []
        if self.rank <= 1 or self.hosts.index(self.hosts[self.rank]) == self.rank:
            # Without rank 0, one rank reports for each node, since it cannot know who else is alive.
            say(message + (f"\n{self.epilogue}" if self.epilogue else ""))
            step = self.failure["step"] if self.failure else self.status.step
            self.report = {"kind": kind, "cause": diagnosis.cause(message), "culprits": blamed, "step": step}
        else:
            time.sleep(1)  # a launcher may kill the rank that reports as soon as one rank has left
        if self.rank == 0:
            for link in self.links.values():
                link.send(end=status, message=message, culprits=culprits, hung=hung)
        self.leave(status, culprits, hung)

    def leave(self, status: int, culprits: list[int], hung: bool) -> NoReturn:
        if hung and self.on_hang:
            briefly(self.on_hang)
        # The other ranks should learn the cause first. And if scancel is killing all, none should report.
        if culprits:
            time.sleep(0.5)
        if self.report:
            briefly(lambda: restarts.tell(f"failure_{self.rank}", **self.report))
            briefly(lambda: self.on_failure(self.report["cause"]))
        # A frozen rank cannot leave by itself. The other ranks of its node end it, or Slurm does.
        for rank in culprits:
            if self.hosts[rank] == self.hosts[self.rank]:
                signals.kill_children(self.rendezvous.members[rank]["pid"])
                with contextlib.suppress(OSError):
                    os.kill(self.rendezvous.members[rank]["pid"], signal.SIGKILL)
        survivors = [rank for rank in range(len(self.hosts)) if rank not in culprits]
        alone = {self.hosts[rank] for rank in culprits} - {self.hosts[rank] for rank in survivors}
        if alone and self.rendezvous.place.launcher == "srun" and self.rank == survivors[0]:
            silent = [self.links[rank] for rank in culprits if rank in self.links and rank not in self.lost]
            if silent:  # for a rank that died with its node, srun must wait: Slurm will requeue the job
                slurm.end_step(cut_off=any(link.cut for link in silent) and not self.restarts)
        signals.exit_now(status)


def briefly(work: Callable[[], None]) -> None:
    """In a thread, since a stuck GPU or disk must not keep a failed job alive."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(5)
