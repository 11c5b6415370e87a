"""The calls to Horovod that both scripts make. They start it without MPI and without horovodrun."""

import os
import threading
import time
from typing import Any

import horovod.torch as hvd
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer
from torch import nn
from torch.optim import Optimizer

from multinode.cluster.environment import LIBRARY_TIMEOUT
from multinode.cluster.job import Job, parts_of
from multinode.errors import InputError
from multinode.strategies import INSTALL


def join(job: Job) -> None:
    """Do horovodrun's work: serve a rendezvous from rank 0, and tell each rank its place."""
    if not hasattr(hvd, "init") or (job.device.type == "cuda" and not hvd.nccl_built()):
        raise InputError(f"Horovod was not built for this torch, or without NCCL. Run: {INSTALL['horovod']}")
    if hvd.is_initialized():
        return
    address = os.environ["MASTER_ADDR"]
    server = RendezvousHTTPServer((address, 0), RendezvousHandler, False) if job.rank == 0 else None
    if server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    across = [ranks[job.local_rank] for ranks in job.nodes if len(ranks) > job.local_rank]
    parts = parts_of(job)
    told = {
        "GLOO_RENDEZVOUS_ADDR": address,
        "GLOO_RENDEZVOUS_PORT": job.once(lambda: server and server.server_address[1]),
        "GLOO_IFACE": parts.hardware.interface,
        "GLOO_TIMEOUT_SECONDS": int(LIBRARY_TIMEOUT.total_seconds()),
        "STALL_CHECK_DISABLE": 1,  # our watchdog reports stalled ranks
        "HOSTNAME": parts.hardware.info.host,
        "RANK": job.rank,
        "SIZE": job.world_size,
        "LOCAL_RANK": job.local_rank,
        "LOCAL_SIZE": len(parts.group.node),
        "CROSS_RANK": across.index(job.rank),
        "CROSS_SIZE": len(across),
    }
    os.environ.update({f"HOROVOD_{name}": str(value) for name, value in told.items()})
    # Horovod sends once per cycle. In the default of 1 ms, few gradients are ready to be sent together.
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
    hvd.init()
    job.barrier()  # all ranks must finish init() before the server stops
    if server:
        server.shutdown()
        server.server_close()


def wrap(model: nn.Module, plain: Optimizer, passes: int) -> Any:
    # We skip broadcast_optimizer_state(), which would take a step of its own on a new optimizer.
    return hvd.DistributedOptimizer(plain, model.named_parameters(), backward_passes_per_step=passes)


def wait_for_gradients(optimizer: Any) -> None:
    # Horovod's own wait keeps Python's global lock, which would silence the watchdog in every rank.
    for handle, _ in optimizer._handles.values():
        while handle is not None and not hvd.poll(handle):
            time.sleep(5e-4)
    optimizer.synchronize()
