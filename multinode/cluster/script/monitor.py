"""The monitor: the parent of one rank's script. It sends rank 0's monitor a heartbeat, and that one decides.

It does for an unchanged script what the watchdog does inside ours. But it gets no word of progress, so it
ends a job only on proof. In turn it has a process of its own, which no long call of the script can silence.
"""

import selectors
import signal
import time
from dataclasses import replace
from pathlib import Path

from multinode.cluster import handoff, signals, slurm
from multinode.cluster.link import Message
from multinode.cluster.restart import requeue, resuming
from multinode.cluster.script import failures, waiting
from multinode.cluster.script.process import Script
from multinode.cluster.script.waiting import State
from multinode.cluster.start.rendezvous import Rendezvous
from multinode.cluster.watch import diagnosis
from multinode.cluster.watch.diagnosis import Failure
from multinode.console import complain, say

# All in seconds.
FROZEN = 10  # for which a script may be stopped
SILENT = 30  # for which a monitor may be out of reach
STANDSTILL = 15  # for which ranks wait, before we say where
STOPPING = 150  # for which a script may save after a signal; our sbatch files warn 180 before the limit


class Monitor:
    def __init__(self, met: Rendezvous, arguments: list[str], env: dict[str, str], logs: Path) -> None:
        self.logs = logs
        self.rank, self.ranks, self.links, self.launcher = met.rank, met.ranks, met.links, met.place.launcher
        self.states = {rank: State() for rank in [self.rank, *self.links]}
        # Times are by our own clock, which stands still while the whole job is suspended.
        self.now = self.last_beat = self.last_running = self.last_alive = 0.0
        self.last_heard = dict.fromkeys(self.links, 0.0)
        self.joined = self.has_failed = self.has_raised = False  # of our own script
        self.failures: list[tuple[float, Failure]] = []  # on rank 0, with the time at which each came
        self.standstill = ""  # where the ranks are, while some of them wait
        self.notices: dict[str, float] = {}  # how long a wait in each place must last to be told again
        self.deadline: float | None = None  # once the scripts have been told to stop
        self.warned = self.requeueing = False
        signal.signal(handoff.JOINED, lambda *_: self.note_joined())
        self.script = Script(arguments, env, logs / f"rank_{self.rank}.log")
        signals.install(lambda number, _: self.forward(number))
        signal.signal(signal.SIGUSR2, lambda number, _: self.forward(number))

    def note_joined(self) -> None:
        self.joined = True

    def forward(self, number: int) -> None:
        # After Ctrl-C, the process that has started this node's ranks sends them TERM as well.
        if number != signal.SIGTERM or signal.SIGINT not in signals.received:
            self.script.send_signal(number)

    def send(self, **message: object) -> None:
        """From rank 0 to all others, or from another rank to rank 0."""
        for link in self.links.values():
            link.send(**message)

    def run(self) -> int:
        """Returns the exit status."""
        selector = selectors.DefaultSelector()
        for rank, link in self.links.items():
            selector.register(link, selectors.EVENT_READ, rank)
        last = time.monotonic()
        while True:
            time.sleep(0.1)  # however many ranks report, rank 0's monitor leaves its core to the script
            lost = [key.data for key, _ in selector.select(0) if not self.links[key.data].read()]
            self.now += min(time.monotonic() - last, 1.0)
            last = time.monotonic()
            for rank, link in self.links.items():
                while link.inbox:
                    message = link.inbox.pop(0)
                    if "end" in message:
                        return self.leave(Failure(**message["end"]), reports=False)
                    if "released" in message:
                        return self.wait_for_script(message["released"])
                    self.handle(rank, message)
            self.watch_script()
            if failure := self.check_links(lost) or (self.rank == 0 and self.check_scripts()):
                return self.end(failure)
            if self.rank == 0 and (status := self.release()) is not None:
                return status

    # What every monitor does

    def handle(self, rank: int, message: Message) -> None:
        self.last_heard[rank] = self.now
        if "state" in message:
            self.states[rank] = State(**message["state"])
        elif "failed" in message:
            self.failures.append((self.now, Failure(**message["failed"])))
        elif "stop" in message:
            self.stop(message["stop"])
        elif "kill" in message:
            self.script.kill()

    def watch_script(self) -> None:
        status = self.script.wait(0)
        state = replace(self.script.state(), joined=self.joined, exit_status=status)
        if state.runs:
            self.last_alive = self.now
        else:
            state = replace(state, still=int(self.now - self.last_alive))
        if not self.has_failed and (failure := self.find_failure(state)):
            self.has_failed = True
            self.failures.append((self.now, failure))
            if self.rank:
                self.send(failed=vars(failure))
        before, self.states[self.rank] = self.states[self.rank], state
        if self.now - self.last_beat >= 1 or (before.joined, before.runs) != (state.joined, state.runs):
            self.last_beat = self.now
            self.send(state=vars(state if self.rank else State(step=state.step)))
        if signals.reason() == "stop" and self.deadline is None:
            self.stop(terminate=True)
        if self.deadline is not None and self.now > self.deadline and state.runs:
            self.script.kill()

    def find_failure(self, state: State) -> Failure | None:
        if not self.script.events.empty():
            event = self.script.events.get()
            if "alone" in event:
                return failures.alone(self.rank, self.ranks, event["alone"])
            self.has_raised = True
            trace, text = event["raised"]
            return failures.raised(trace, text, self.rank, self.ranks, state)
        if state.exit_status and self.deadline is None and signals.reason() != "stop":
            failure = failures.exited(state.exit_status, self.rank, self.ranks, state)
            explained = self.joined and state.exit_status > 0  # by join() itself
            return replace(failure, kind="final", message="") if explained else failure
        if not self.script.is_stopped():
            self.last_running = self.now
        elif self.now - self.last_running > FROZEN:
            return failures.frozen(self.rank, self.ranks, state, FROZEN)
        return None

    def check_links(self, lost: list[int]) -> Failure | None:
        if lost:
            return diagnosis.dead(lost, self.ranks, self.states[lost[0]].status, diagnosis.ADVICE)
        silences = {rank: self.now - heard for rank, heard in self.last_heard.items()}
        if max(silences.values(), default=0) > SILENT:
            quiet = [rank for rank, silence in silences.items() if silence > SILENT / 2]
            return diagnosis.silent(quiet, self.ranks, self.states[quiet[0]].status, SILENT)
        return None

    def stop(self, terminate: bool) -> None:
        """Give every script its time to save, also if the signal has reached only one monitor."""
        if self.deadline is None:
            self.deadline = self.now + STOPPING
            self.send(stop=terminate)
            if terminate and signals.reason() != "stop":
                self.script.send_signal(signal.SIGTERM)

    # What rank 0's monitor decides

    def check_scripts(self) -> Failure | None:
        if signal.SIGUSR1 in signals.received and not self.warned and not self.failures:
            self.warned = True
            self.meet_time_limit()
        if self.deadline is not None:
            if waiting.deadlock(self.states, STANDSTILL):  # signal handlers that each began at another step
                self.deadline = self.now
                self.send(kill=True)
            return None
        if not self.failures:
            return self.check_waiting()
        # The cause may be on its way, or its rank may still be in a `finally` block.
        patience = 5 if all(failures.is_symptom(failure) for _, failure in self.failures) else 0.3
        if self.now - self.failures[0][0] < patience:
            return None
        failure = self.first_cause()
        if self.standstill and failure.message:  # the rank that torch's timeout ends is not the one to blame
            message = f"{self.standstill}\nmultinode: {failure.message}"
            failure = replace(failure, culprits=[], message=message)
        return failure

    def first_cause(self) -> Failure:
        return failures.first_cause([failure for _, failure in self.failures], self.states, self.ranks)

    def check_waiting(self) -> Failure | None:
        self.standstill = ""
        longest = max(self.states.values(), key=lambda state: state.still * state.waits)
        debugging = any(state.debugging for state in self.states.values())
        if not self.links or not longest.waits or longest.still < STANDSTILL or debugging:
            return None
        if waiting.deadlock(self.states, STANDSTILL):
            return failures.deadlock(self.states, self.ranks)
        self.standstill = f"ranks have waited for {longest.still} s.\n"
        self.standstill += waiting.describe(self.states, self.ranks)
        # A validation on rank 0 makes the others wait in every epoch, which is worth telling only once.
        if longest.still >= self.notices.get(longest.stack, 2 * STANDSTILL):
            self.notices[longest.stack] = 4 * longest.still
            complain(f"{self.standstill}\nThis may be long work and no hang, so the job goes on.")
        return None

    def meet_time_limit(self) -> None:
        if not slurm.in_batch_job() or self.deadline is not None:
            return
        if problem := resuming.why_no_requeue():
            complain(f"the time limit is near, and the job will not be requeued: {problem}.")
            return
        self.requeueing = True
        self.stop(terminate=not any(state.handles_usr1 for state in self.states.values()))

    def release(self) -> int | None:
        """Let the monitors go, once all scripts have ended or watch themselves. Returns the exit status."""
        states = self.states.values()
        if all(state.joined for state in states) and not self.failures:
            resuming.note_joined(self.logs)
            self.send(released=None)
            return self.wait_for_script(None)
        if any(state.runs for state in states) or (self.failures and self.deadline is None):
            return None
        if self.failures and not failures.is_symptom(failure := self.first_cause()):
            complain(failure.message)  # such as a save that has failed after the signal
        status = (
            0 if self.requeueing else next((state.exit_status for state in states if state.exit_status), 0)
        )
        self.send(released=status)
        if self.requeueing and signals.reason() != "stop":
            if problem := requeue.requeue():
                complain(f"the script was stopped for the time limit, and not requeued: {problem}")
                return 1
            say("Requeued before the time limit.")
        return self.wait_for_script(status)

    # The end

    def wait_for_script(self, job_status: int | None) -> int:
        own = self.script.wait() or 0
        status = own if job_status is None else job_status
        return 128 - status if status < 0 else status

    def end(self, failure: Failure) -> int:
        if self.rank == 0:
            self.send(end=vars(failure))
        # Without rank 0, one rank reports for each node, since it cannot know who else is alive.
        return self.leave(failure, reports=self.rank <= 1 or self.ranks.is_first_on_its_node(self.rank))

    def leave(self, failure: Failure, reports: bool) -> int:
        if failure.message:
            self.script.mute()
            if reports:
                time.sleep(0.5)  # if scancel is killing all ranks, none should report
                advice = "" if failure.kind == "final" else resuming.advice(failure.step)
                complain(f"{failure.message}\nEach rank has its own log in {self.logs}.{advice}")
                handoff.write_for_supervisor(f"failure_{self.rank}", **vars(failure))
        # A script that has raised is on its way out, through exit handlers that may upload its metrics.
        self.script.end(terminate=not self.has_raised and bool(failure.message))
        if failure.kind == "silent" and self.launcher == "srun" and reports:
            slurm.end_step(cut_off=False)  # a frozen monitor cannot leave by itself
        return failure.status
