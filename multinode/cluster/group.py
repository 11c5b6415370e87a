"""A second process group, on gloo, so that small messages between the CPUs never wait for the GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from multinode.cluster.phases import Phases
from multinode.cluster.start import devices
from multinode.cluster.start.devices import Hardware
from multinode.cluster.watch.watchdog import Watchdog
from multinode.console import say

T = TypeVar("T")


class PendingSum(NamedTuple):
    """Sums over all ranks that are under way. Reading them waits for the other ranks."""

    sums: torch.Tensor
    work: dist.Work | None

    def read(self) -> list[float]:
        if self.work:
            self.work.wait()
        return self.sums.tolist()


class Group:
    """All ranks make each call together. The first call connects them."""

    def __init__(self, watchdog: Watchdog, phases: Phases, hardware: Hardware, store: object) -> None:
        """`store` is rank 0's TCPStore. The group holds a reference only to keep the store alive."""
        self.watchdog, self.phases, self.store = watchdog, phases, store
        self.device, self.backend = hardware.device, hardware.backend
        self.rank, self.ranks, self.world_size = watchdog.rank, watchdog.ranks, len(watchdog.ranks.hosts)
        self.node = self.ranks.node_of(self.rank)  # the ranks on this node
        self.device_infos = [hardware.info] * self.world_size  # each rank's own, once they are connected
        self.connected: dist.ProcessGroup | None = None

    def say(self, text: str) -> None:
        """Print on rank 0. Unlike the other methods, this is not a collective."""
        if self.rank == 0:
            say(text)

    def open(self, backend: str | None = None) -> dist.ProcessGroup:
        """Return the gloo group. If the script has no default group yet, create one with `backend`."""
        if self.connected is None:
            with self.phases.during("connecting"):
                self.connected = self.connect(backend or self.backend)
        return self.connected

    def connect(self, backend: str) -> dist.ProcessGroup:
        if not dist.is_initialized():
            # No rank connects while the script may still be setting variables on rank 0, as Lightning's
            # seed_everything() does. export_rendezvous() says why that could crash.
            self.watchdog.meet("connect")
            dist.init_process_group(backend)
        group = dist.new_group(backend="gloo")
        dist.all_gather_object(self.device_infos, self.device_infos[self.rank], group=group)
        for warning in devices.check(self.device_infos):
            self.say(warning)
        # NCCL connects on first use, so use it here, where the watchdog's timeout applies.
        if "nccl" in dist.get_backend():
            dist.all_reduce(torch.zeros(1, device=self.device))
            torch.cuda.synchronize()
        return group

    def barrier(self) -> None:
        dist.barrier(self.open())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.open())
        return values

    def gather_on_rank_0(self, value: T) -> list[T]:
        """Rank 0 gets every rank's value, and the other ranks get an empty list."""
        values = [value] * self.world_size if self.rank == 0 else []
        if self.world_size > 1:
            dist.gather_object(value, values or None, group=self.open(), dst=0)
        return values

    def once(self, work: Callable[[], T]) -> T:
        group = self.open()
        box: list[Any] = [work() if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=group)
        return box[0]

    def start_sum(self, *numbers: float) -> PendingSum:
        sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_size == 1:
            return PendingSum(sums, None)
        return PendingSum(sums, dist.all_reduce(sums, group=self.open(), async_op=True))

    def max_over_ranks(self, *numbers: float) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.open())
        return values.tolist()
