"""A second process group, on gloo, so that small messages between the CPUs never wait for the GPU."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from multinode.cluster.ranks import by_node
from multinode.cluster.start import devices
from multinode.cluster.start.devices import DeviceInfo
from multinode.cluster.watch.watchdog import Watchdog
from multinode.console import say

T = TypeVar("T")

# The watchdog decides when a job hangs. A library's own timeout would end healthy ranks that wait
# for a slow one or for a breakpoint.
LIBRARY_TIMEOUT = timedelta(days=7)


class PendingSum(NamedTuple):
    """Sums over all ranks that are under way. Reading them waits for the other ranks."""

    sums: torch.Tensor
    work: dist.Work | None

    def read(self) -> list[float]:
        if self.work:
            self.work.wait()
        return self.sums.tolist()


def export_rendezvous(watchdog: Watchdog) -> object:
    """Set the variables that torchrun would, for a store on any free port. Rank 0 must hold on to it."""
    rank, nodes = watchdog.rank, by_node(watchdog.ranks.hosts)
    node, address = next(ranks for ranks in nodes if rank in ranks), os.environ["MASTER_ADDR"]
    # The variables come before the store. Its thread may read the environment whenever a rank connects, and
    # glibc's getenv() can crash if another thread adds a variable at that moment.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(watchdog.ranks.hosts)))
    os.environ.update(LOCAL_RANK=str(node.index(rank)), LOCAL_WORLD_SIZE=str(len(node)))
    if rank:
        os.environ["MASTER_PORT"] = str(watchdog.announce("port", 0))
        return None
    listener = socket.create_server((address if len(nodes) == 1 else "", 0), backlog=4096)
    port = listener.getsockname()[1]
    os.environ["MASTER_PORT"] = str(port)
    # init_process_group() makes a second store on this port, which multi_tenant allows.
    options: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, **options)
    watchdog.announce("port", port)
    return store


class Group:
    """All ranks make each call together. The first call connects them."""

    def __init__(
        self,
        watchdog: Watchdog,
        device: torch.device,
        device_info: DeviceInfo,
        backend: str,
        connecting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.watchdog, self.device, self.backend, self.connecting = watchdog, device, backend, connecting
        self.rank, self.size = watchdog.rank, len(watchdog.ranks.hosts)
        self.device_infos = [device_info] * self.size  # each rank's own, once they are connected
        self.connected: dist.ProcessGroup | None = None

    def open(self, backend: str | None = None) -> dist.ProcessGroup:
        """If the script has not called init_process_group(), this does, with `backend` or the job's."""
        if self.connected is None:
            with self.connecting():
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
            if self.rank == 0:
                say(warning)
        if "nccl" in dist.get_backend():  # NCCL connects on first use: let that be here, where it is timed
            dist.all_reduce(torch.zeros(1, device=self.device))
            torch.cuda.synchronize()
        return group

    def barrier(self) -> None:
        dist.barrier(self.open())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.open())
        return values

    def gather_on_rank_0(self, value: T) -> list[T]:
        """The other ranks get an empty list."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.open(), dst=0)
        return values

    def once(self, work: Callable[[], T]) -> T:
        group = self.open()
        box: list[Any] = [work() if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=group)
        return box[0]

    def start_sum(self, *numbers: float) -> PendingSum:
        sums = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.size == 1:
            return PendingSum(sums, None)
        return PendingSum(sums, dist.all_reduce(sums, group=self.open(), async_op=True))

    def max_over_ranks(self, *numbers: float) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.open())
        return values.tolist()
