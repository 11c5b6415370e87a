"""One rank of a job: who it is, its steps, and its end."""

import atexit
import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from multinode.cluster import patches, records, signals
from multinode.cluster.group import LIBRARY_TIMEOUT, Group, export_rendezvous
from multinode.cluster.ranks import by_node
from multinode.cluster.restart import code, requeue, resuming
from multinode.cluster.restart.clock import Clock
from multinode.cluster.start import affinity, devices, network
from multinode.cluster.stopping import LateSignals, Stopping
from multinode.cluster.watch import shutdown
from multinode.cluster.watch.judge import SLOW_WORK
from multinode.cluster.watch.timeline import Timeline
from multinode.cluster.watch.watchdog import Watchdog
from multinode.console import say

T = TypeVar("T")


class Saved(NamedTuple):
    step: int
    path: Path


class Job:
    def __init__(
        self,
        watchdog: Watchdog,
        accelerator: str = "auto",
        *,
        workers: int | None = None,
        backend: str | None = None,
        source: code.Snapshot | None = None,
        own_script: bool = False,
    ) -> None:
        """In a user's `own_script`, we expect no progress and take no signal until it counts its steps."""
        self.watchdog, self.rank, self.ranks = watchdog, watchdog.rank, watchdog.ranks
        self.hosts, self.nodes = list(self.ranks.hosts), by_node(self.ranks.hosts)
        self.host, self.world_size = self.hosts[self.rank], len(self.hosts)
        self.node = next(ranks for ranks in self.nodes if self.rank in ranks)
        self.local_rank = self.node.index(self.rank)
        self.source, self.own_script = source, own_script

        set_variables()
        self.device, self.device_info = devices.pick(accelerator, self.host, self.local_rank, len(self.node))
        os.environ["DS_ACCELERATOR"] = self.device.type  # DeepSpeed would guess, when it is imported
        if own_script and self.device.type == "cpu":  # or accelerate would let each rank train alone
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        self.backend = backend or devices.backend_for(self.device)
        self.workers, threads = devices.split_cpus(
            workers, self.device.type == "cuda", len(self.node), os.environ
        )
        if self.device.type == "cuda":
            affinity.bind(self.device.index, len(self.node), self.workers + threads)
        # Even with the same number, this call makes MKL thread small products, which slows a step by a tenth.
        if "OMP_NUM_THREADS" not in os.environ and threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        patches.let_loader_workers_ignore_signals()
        # Where the watchdog cannot tell a hang from work, torch's timeout is what ends one.
        patches.set_default_timeout(
            timedelta(seconds=max(SLOW_WORK, watchdog.timeout) + 600) if own_script else LIBRARY_TIMEOUT
        )

        self.timeline = Timeline()
        self.clock = Clock(self.timeline) if self.rank == 0 else None
        self.group = Group(
            watchdog, self.device, self.device_info, self.backend, lambda: self.phase("connecting")
        )
        self.stop = Stopping(self.group, self.clock)
        self.late_signals: LateSignals | None = None
        self.scripts_handlers: dict[int, Any] = {}  # what hold_signals() has replaced
        self.our_handler: object = None
        self.saved: Saved | None = None  # the newest checkpoint
        self.run: Path | None = None  # the folder of the checkpoints
        self.has_stepped = self.finished = False
        self.seconds_loading = 0.0
        self.mark_callbacks: list[Callable[[str, int], None]] = []
        self.step_callbacks: list[Callable[[int], None]] = []
        self.loop_callbacks: list[tuple[Callable[[int], None], Callable[[int], None]]] = []
        self.services = contextlib.ExitStack()
        self.last_words: Callable[[], str] = lambda: self.conclude(self.step >= self.last)
        atexit.register(self.leave_unfinished)

        self.mark("connecting")
        self.interface = os.environ["GLOO_SOCKET_IFNAME"].partition(",")[0]
        self.store = export_rendezvous(watchdog)
        self.mark("setting up", slow=True)
        watchdog.expect_progress(not own_script)

    # Talking to the other ranks

    def say(self, text: str) -> None:
        """Print on rank 0."""
        if self.rank == 0:
            say(text)

    def barrier(self) -> None:
        self.group.barrier()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.group.gather(value)

    def once(self, work: Callable[[], T]) -> T:
        """Run on rank 0 while the others wait, and give all of them the result."""
        return self.group.once(work)

    # Saying what this rank does

    def mark(self, phase: str, step: int | None = None, slow: bool = False) -> None:
        """Tell the watchdog, the timeline and any profiler what comes next. Slow work may take two hours."""
        for callback in self.mark_callbacks:
            callback(phase, self.watchdog.status.step if step is None else step)
        self.timeline.mark(phase)
        self.watchdog.mark(phase, step, slow)

    @contextlib.contextmanager
    def phase(self, name: str, slow: bool = False) -> Iterator[None]:
        """For our own work in the midst of the script's, whose phase then goes on."""
        before = self.watchdog.status
        self.mark(name, slow=slow)
        self.watchdog.expect_progress(True)
        try:
            yield
        except (
            BaseException
        ):  # the phase keeps its name for the report, but the script may catch this and go on
            self.watchdog.show(self.watchdog.status._replace(slow=before.slow, watched=before.watched))
            raise
        self.watchdog.expect_progress(before.watched)
        self.mark(before.phase, slow=before.slow)

    def allow_slow_work(self) -> None:
        """Let the present phase take two hours."""
        self.watchdog.allow_slow_work()

    def count_loading(self, seconds: float) -> None:
        self.seconds_loading += seconds

    def on_mark(self, callback: Callable[[str, int], None]) -> None:
        """For a profiler. It is called with each phase and its step."""
        self.mark_callbacks.append(callback)

    def on_step(self, callback: Callable[[int], None]) -> None:
        """It is called as each step begins."""
        self.step_callbacks.append(callback)

    def around_steps(self, before: Callable[[int], None], after: Callable[[int], None]) -> None:
        """These are called just before and after the body of a loop over steps()."""
        self.loop_callbacks.append((before, after))

    # Steps, and stopping

    def steps(self, done: int, last: int) -> Iterator[int]:
        """The steps from done + 1 to last. After a signal, it ends early, at the same step on every rank."""
        # If a signal has ended an earlier loop, the steps up to `done` never ran.
        self.stop.move_to(None if self.interrupted else done, last)
        if self.own_script and not self.late_signals:
            self.late_signals = LateSignals(self.group)
        self.begin_loop()
        recent = deque[float](maxlen=2)
        try:
            while not self.stopping:
                # The first step may compile. And a script's steps may be epochs, which outlast the timeout.
                long = self.own_script and all(seconds > self.watchdog.timeout / 3 for seconds in recent)
                self.begin_step(self.step + 1, slow=long or not recent)
                began = time.monotonic()
                for before, _ in self.loop_callbacks:
                    before(self.step)
                yield self.step
                for _, after in self.loop_callbacks:
                    after(self.step)
                recent.append(time.monotonic() - began)
        finally:
            self.end_loop()

    def begin_loop(self) -> None:
        """From here on the script reports its progress, and looks for a signal after each step."""
        self.watchdog.expect_progress(True)
        self.hold_signals()

    def end_loop(self) -> None:
        """What follows is probably an evaluation or an export, which reports no progress."""
        self.allow_slow_work()
        self.watchdog.expect_progress(not self.own_script)

    def begin_step(self, step: int, slow: bool = False) -> None:
        self.stop.move_to(step)
        if not self.has_stepped and self.run and self.rank == 0:
            requeue.count(self.run, step - 1, *self.timeline.last_launch())
        self.has_stepped = True
        self.mark("training", step, slow)
        self.timeline.begin_step(step, self.last)
        for callback in self.step_callbacks:
            callback(step)
        if self.late_signals:
            self.late_signals.begin_step()
        self.stop.vote()

    def hold_signals(self) -> None:
        """From now on, a signal waits for the end of a step. The script's own handler is called too."""
        if not self.own_script:
            return
        # The script may have put a handler of its own in the place of ours, since an earlier call.
        present = signals.handlers()
        theirs = {number: present[number] for number in present if present[number] is not self.our_handler}
        if not theirs:
            return
        self.scripts_handlers |= theirs
        self.our_handler = signals.install(self.pass_signal_on)

    def pass_signal_on(self, number: int, frame: FrameType | None) -> None:
        if self.late_signals and not self.finished:
            self.late_signals.report()
        handler = self.scripts_handlers[number]
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, frame)

    @property
    def step(self) -> int:
        return self.stop.step

    @property
    def last(self) -> float:
        return self.stop.last

    def stop_reason(self) -> str | None:
        """As the ranks have agreed: "stop" for TERM or Ctrl-C, and "requeue" for USR1 or the time limit."""
        return self.stop.verdict().reason or (self.late_signals.settle() if self.late_signals else None)

    @property
    def interrupted(self) -> bool:
        return self.stop_reason() is not None

    @property
    def stopping(self) -> bool:
        """Whether this step is the last, by count or by a signal. One rank alone may ask."""
        return self.interrupted or self.step >= self.last

    def out_of_time(self) -> bool:
        """Whether to abandon long work, such as a validation. All ranks ask together."""
        self.stop.vote()
        # After TERM, Slurm kills within seconds. After the last step, USR1 has no training left to requeue.
        reason, late, _ = self.stop.verdict()
        return reason == "stop" or late or (reason is not None and self.step < self.last)

    # The run folder, as far as Checkpoints tells of it

    def keep_records_in(self, run: Path, minutes: float | None) -> None:
        """The code, the timeline, and after a hang the flight recorder. A save is due every `minutes`."""
        is_first, self.run = not self.run, run
        self.watchdog.tell(resumable=bool(self.saved))
        dump = patches.flight_recorder(run / "flight_recorder" / f"rank_{self.rank}")
        self.watchdog.on_failure(lambda failure: dump() if failure.hung else None)
        if not self.clock:
            return
        if is_first:
            resuming.refuse_another_run(self.watchdog.member.record, run)
        self.clock.save_every(minutes)
        self.timeline.keep_in(run)
        self.watchdog.on_failure(lambda failure: self.timeline.end(failure.cause))
        records.note(run=str(run.absolute()))
        if self.source:
            for note in code.keep(self.source, run, self.watchdog.member.agents):
                say(note)

    def note_resumed(self, run: Path, saved: Saved | None) -> None:
        self.saved = saved
        self.watchdog.tell(resumable=bool(saved))

    def begin_save(self) -> None:
        if self.clock:
            self.clock.begin_save()

    def note_saved(self, saved: Saved, seconds: float) -> None:
        self.saved = saved
        self.timeline.note_save(seconds)
        self.watchdog.tell(resumable=True)

    # The end

    def on_finish(self, callback: Callable[[], object]) -> None:
        """finish() calls these, the last one first."""
        self.services.callback(callback)

    def finish_with(self, last_words: Callable[[], str]) -> None:
        """Have rank 0 say these in place of conclude()."""
        self.last_words = last_words

    def conclude(self, finished: bool, resume_command: str | None = None) -> str:
        """Requeue the job if USR1 has cut it short, and say where it stands."""
        where = f"step {self.step}"
        if self.saved and self.saved.step == self.step:
            where += f", saved in {self.saved.path}"
        elif self.saved:
            where += f", not saved. The newest checkpoint is {self.saved.path}"
        elif self.run:
            where += ", with no checkpoint"
        if finished:
            return f"Finished at {where}."
        if self.own_script and not self.has_stepped:
            return f"The newest checkpoint is {self.saved.path}." if self.saved else ""
        if self.stop_reason() == "requeue" and (self.step < self.last or self.stop.verdict().late):
            if not (problem := requeue.requeue()):
                return f"Requeued at {where}."
            where += f", and not requeued ({problem})"
        return f"Stopped at {where}." + (f"\nTo continue the run: {resume_command}" if resume_command else "")

    def finish(self) -> None:
        """Wait for the last save, requeue the job if USR1 has cut the loop short, and leave."""
        if self.finished:
            return
        reason = self.stop_reason()  # every rank completes the last vote
        self.finished = True
        self.mark("finishing", slow=True)
        self.watchdog.expect_progress(True)
        self.services.close()
        self.timeline.mark("finishing")
        self.timeline.end({"stop": "a signal", "requeue": "the time limit", None: "done"}[reason])
        if self.rank == 0 and (words := self.last_words()):
            say(words)
        self.watchdog.finish()  # nobody closes a connection that another rank still reads
        if dist.is_initialized():
            shutdown.close(self.destroy_groups, "destroy_process_group()")
        if not self.own_script:
            shutdown.limit_exit()
        elif not reason:  # a job that is being stopped gets more signals, which must not change its status
            for number, handler in self.scripts_handlers.items():
                signal.signal(number, handler)

    def destroy_groups(self) -> None:
        if self.device.type == "cuda":  # each thread has a current GPU of its own
            torch.cuda.set_device(self.device)
        dist.destroy_process_group()

    def leave_unfinished(self) -> None:
        """If a script exits without calling finish(), the save that is under way is still completed."""
        if not self.finished:
            self.watchdog.mark("exiting without job.finish()")
            self.watchdog.expect_progress(False)
            self.watchdog.complete_work()


def set_variables() -> None:
    # This lets freed blocks of one size serve another, so that fragments do not run a GPU out of memory.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # After an error on the GPU, NCCL's own thread would abort the process before Python can report it.
    os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
    os.environ.update(network.triton_cache(os.environ))
