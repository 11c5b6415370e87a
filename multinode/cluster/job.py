"""Join a job, and be one of its ranks: the device, the steps, the stop signal and the end."""

import atexit
import contextlib
import functools
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch.utils.data._utils import signal_handling

from multinode.cluster import devices as gpus
from multinode.cluster import launcher, network, rendezvous, requeue, roll_call, signals
from multinode.cluster.watchdog import Watchdog
from multinode.console import say
from multinode.errors import InputError, JobError

T = TypeVar("T")

# The watchdog decides when a job hangs. A library's own timeout would end healthy ranks that wait
# for a slow one or for a breakpoint.
LIBRARY_TIMEOUT = timedelta(days=7)


def join(
    *,
    devices: int | None = None,
    accelerator: str = "auto",
    timeout: float = 300,
    same: Mapping[str, object] = {},
    max_restarts: int = 3,
) -> "Job":
    """Make this process a rank of a job, under any launcher. With none, it starts `devices` ranks.

    It returns once all ranks have arrived with equal values in `same`. From then on, a rank that makes no
    progress for `timeout` seconds ends the job by name. Under `devices` or submit.sh, all ranks then start
    again, up to `max_restarts` times with no new checkpoint. Call init_process_group() afterwards, as ever.
    """
    signals.install()
    place = launcher.Place()
    try:
        place = launcher.detect(os.environ, identity=repr([Path(sys.argv[0]).name, *sys.argv[1:]]))
        if (
            accelerator not in ("auto", "cpu", "cuda")
            or (devices is not None and devices < 1)
            or timeout <= 0
        ):
            raise InputError("join() takes accelerator auto, cpu or cuda, and devices and timeout above 0")
        if max_restarts < 0:
            raise InputError(f"max_restarts={max_restarts}: expected 0 or more")
        launcher.refuse_idle_nodes(place, None, os.environ)
        processes = launcher.processes_to_start(place, devices, accelerator, os.environ)
        roll_call.start_local_ranks(place, processes, devices)
    except JobError as error:
        rendezvous.refuse(place, error)
    watchdog = roll_call.attend(place, same, timeout, max_restarts)
    warnings = launcher.check_layout(watchdog.hosts, place, None, devices, os.environ)
    job = Job(watchdog, accelerator)
    for warning in warnings:
        job.say(warning)
    return job


class PendingSum(NamedTuple):
    """Sums over all ranks that are under way. Reading them waits for the other ranks."""

    sums: torch.Tensor
    work: dist.Work | None

    def read(self) -> list[float]:
        if self.work:
            self.work.wait()
        return self.sums.tolist()


class Job:
    def __init__(self, watchdog: Watchdog, accelerator: str = "auto", workers: int | None = None) -> None:
        self.watchdog, self.rank, self.hosts = watchdog, watchdog.rank, watchdog.hosts
        self.host, self.world_size = self.hosts[self.rank], len(self.hosts)
        # Lists of ranks, one for each node. They need not be consecutive or equally long.
        self.nodes = [
            [rank for rank, host in enumerate(self.hosts) if host == name]
            for name in dict.fromkeys(self.hosts)
        ]
        self.node = next(ranks for ranks in self.nodes if self.rank in ranks)
        self.local_rank = self.node.index(self.rank)

        # This lets freed blocks of one size serve another, so that fragments do not run a GPU out of memory.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        if cache := os.environ.get("TRITON_CACHE_DIR"):  # nodes that compile into one shared folder crash
            os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, self.host)
        self.device, self.device_info = gpus.pick(accelerator, self.host, self.local_rank, len(self.node))
        on_gpu = self.device.type == "cuda"
        self.backend = "nccl" if on_gpu else "gloo"
        os.environ["DS_ACCELERATOR"] = self.device.type  # DeepSpeed would guess, when it is imported
        self.workers, threads = gpus.split_cpus(workers, on_gpu, len(self.node), os.environ)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(threads)
        gpus.keep_freed_memory()
        # torch calls this in every forked loader worker, where its own version lets Slurm's TERM kill it.
        signal_handling._set_worker_signal_handlers = signals.ignore_signals

        self.step, self.last = 0, float("inf")  # the step that is under way, and the loop's last one
        self.agreed: str | None = None  # the signal that the ranks have agreed on
        self.pending: PendingSum | None = None
        self.clock: Callable[[], tuple[bool, bool]] = lambda: (False, False)  # on rank 0, Checkpoints sets it
        self.late, self.save_due = False, False  # what that clock has said, as the ranks have agreed
        self.seconds_loading = 0.0
        self.saved: tuple[int, Path | None] | None = None  # the newest checkpoint, if the job makes any
        self.listeners: list[Callable[[str, int], None]] = []  # called with each mark's phase and step
        self.services = contextlib.ExitStack()  # what finish() closes, the last one first
        self.last_words: Callable[[], str] = lambda: requeue.conclude(self, self.step >= self.last)
        self.resume_command: str | None = None
        self.finished = False
        atexit.register(self.leave_unfinished)

        self.mark("connecting")
        self.interface = network.choose(watchdog.rendezvous.members, self.rank)
        self.export_rendezvous()
        self.mark("setting up", slow=True)

    def export_rendezvous(self) -> None:
        """Set the variables that torchrun would, for a store on any free port that rank 0 holds open."""
        address = os.environ["MASTER_ADDR"]
        if self.rank == 0:
            listener = socket.create_server((address if len(self.nodes) == 1 else "", 0), backlog=4096)
            port = listener.getsockname()[1]
        else:
            port = self.watchdog.announcements.get()
        # These come before the store. Its thread may read the environment whenever a rank connects, and
        # glibc's getenv() can crash if another thread adds a variable at that moment.
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.world_size), MASTER_PORT=str(port))
        os.environ.update(LOCAL_RANK=str(self.local_rank), LOCAL_WORLD_SIZE=str(len(self.node)))
        if self.rank == 0:
            # init_process_group() makes a second store on this port, which multi_tenant allows.
            options: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach()}
            self.store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, **options)
            self.watchdog.announce(port)
        # Every group takes these, also those that FSDP and DeepSpeed make.
        c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = LIBRARY_TIMEOUT

    @functools.cached_property
    def group(self) -> dist.ProcessGroup:
        """A second process group, on gloo, so that small CPU messages never wait for the GPU."""
        before = self.watchdog.status
        self.mark("connecting")
        if not dist.is_initialized():
            # No rank connects while the script may still be setting variables on rank 0, as Lightning's
            # seed_everything() does. export_rendezvous() says why that could crash.
            if self.rank == 0:
                self.watchdog.announce("connect")
            else:
                self.watchdog.announcements.get()
            dist.init_process_group(self.backend)
        self.watchdog.catch_exceptions()  # init_process_group() has put its own hook there
        group = dist.new_group(backend="gloo")
        self.device_infos = [self.device_info] * self.world_size
        dist.all_gather_object(self.device_infos, self.device_info, group=group)
        for warning in gpus.check(self.device_infos):
            self.say(warning)
        if "nccl" in dist.get_backend():  # NCCL connects on first use: let that be here, where it is timed
            dist.all_reduce(torch.zeros(1, device=self.device))
            torch.cuda.synchronize()
        if self.watchdog.rendezvous.listener:
            self.watchdog.rendezvous.listener.close()
        self.mark(before.phase, slow=before.slow)
        return group

    def say(self, text: str) -> None:
        if self.rank == 0:
            say(text)

    def mark(self, phase: str, step: int | None = None, slow: bool = False) -> None:
        """Tell the watchdog what this rank does next. Slow work may take two hours, whatever the timeout."""
        for listener in list(self.listeners):
            listener(phase, self.watchdog.status.step if step is None else step)
        self.watchdog.mark(phase, step, slow)

    def barrier(self) -> None:
        dist.barrier(self.group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def once(self, work: Callable[[], T]) -> T:
        """Run on rank 0 while the others wait, and give all of them the result."""
        group = self.group
        box: list[Any] = [work() if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=group)
        return box[0]

    def start_sum(self, *numbers: float) -> PendingSum:
        sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_size == 1:
            return PendingSum(sums, None)
        return PendingSum(sums, dist.all_reduce(sums, group=self.group, async_op=True))

    def largest(self, *numbers: float) -> list[float]:
        """Of each number, the largest that any rank has."""
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.group)
        return values.tolist()

    def steps(self, done: int, last: int) -> Iterator[int]:
        """The steps from done + 1 to last. After a signal, it ends early, at the same step on every rank."""
        self.last = last
        if not self.interrupted:  # if a signal has ended an earlier loop, the steps up to `done` never ran
            self.step = done
        try:
            while not self.stopping:
                self.begin_step(self.step + 1, slow=self.step == done)
                yield self.step
        finally:  # what follows the loop is probably an evaluation or an export, which marks no progress
            self.watchdog.status.slow = True

    def begin_step(self, step: int, slow: bool = False) -> None:
        self.step = step
        self.mark("training", step, slow)
        self.exchange_signals()

    def exchange_signals(self) -> None:
        """Start to agree on any signal that a rank has had, without waiting. All ranks call this."""
        self.agreed, received = self.signal, set(signals.received)
        self.pending = self.start_sum(
            len(received - {signal.SIGUSR1}), signal.SIGUSR1 in received, *self.clock()
        )

    @property
    def signal(self) -> str | None:
        """As the ranks have agreed: "stop" for TERM or Ctrl-C, and "requeue" for USR1 or the time limit."""
        if self.pending:
            (stops, requeues, late, due), self.pending = self.pending.read(), None
            self.late, self.save_due = self.late or late > 0, due > 0
            self.agreed = "requeue" if requeues or self.late else None
            if stops:
                self.agreed = "stop"
        return self.agreed

    @property
    def interrupted(self) -> bool:
        return self.signal is not None

    @property
    def stopping(self) -> bool:
        """Whether this step is the last, by count or by a signal. One rank alone may ask."""
        return self.interrupted or self.step >= self.last

    def out_of_time(self) -> bool:
        """Whether to abandon long work, such as a validation. All ranks ask together."""
        self.exchange_signals()
        # After TERM, Slurm kills within seconds. After the last step, USR1 has no training left to requeue.
        return self.signal == "stop" or self.late or (self.interrupted and self.step < self.last)

    def record_hangs_in(self, folder: Path) -> None:
        """Have each rank write torch's flight recorder, its last collectives, if the watchdog ends a hang.

        torch does that by itself only on its own timeout, which never comes.
        """
        name = "_dump_nccl_trace" if "nccl" in dist.get_backend() else "_dump_fr_trace"

        def dump() -> None:
            with contextlib.suppress(OSError):
                folder.mkdir(exist_ok=True)
                (folder / f"rank_{self.rank}").write_bytes(getattr(torch._C._distributed_c10d, name)())

        self.watchdog.on_hang = dump

    def finish(self) -> None:
        """Wait for the last save, requeue the job if USR1 has cut the loop short, and leave."""
        if self.finished:
            return
        self.finished = True
        self.mark("finishing", slow=True)
        self.agreed = self.signal  # every rank completes the last exchange
        self.services.close()
        if self.rank == 0 and (words := self.last_words()):
            say(words)
        self.watchdog.wait_for_all()  # nobody closes a connection that another rank still reads
        if dist.is_initialized():
            dist.destroy_process_group()

    def leave_unfinished(self) -> None:
        """If a script exits without calling finish(), the save that is under way is still completed."""
        if not self.finished:
            self.watchdog.mark("exiting without job.finish()", slow=True)
            self.watchdog.before_failing(self.watchdog.timeout)
            self.watchdog.wait_for_all(timeout=10)
