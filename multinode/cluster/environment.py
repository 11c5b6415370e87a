"""What joining a job changes in a process: variables, threads, cores and two defaults of torch.

docs/architecture.md lists these effects, and the few that belong to one library.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from multinode.cluster import patches
from multinode.cluster.start import affinity, devices, network
from multinode.cluster.start.devices import Hardware
from multinode.cluster.watch.judge import SLOW_WORK
from multinode.cluster.watch.watchdog import Watchdog

# The watchdog decides when a job hangs. A library's own timeout would end healthy ranks that wait
# for a slow one or for a breakpoint.
LIBRARY_TIMEOUT = timedelta(days=7)
# A variable that the user has set keeps its value.
DEFAULTS = {
    # Expandable segments let the allocator reuse freed blocks of any size, so fragments do not cause OOM.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    # After an error on the GPU, NCCL's own thread would abort the process before Python can report it.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Hydra would catch an exception, and leave the other ranks only an exit status.
    "HYDRA_FULL_ERROR": "1",
}


def prepare_process(
    watchdog: Watchdog, accelerator: str, workers: int | None, backend: str | None, own_script: bool
) -> Hardware:
    """Pick this rank's GPU and cores, and set the variables that the libraries read."""
    host, node = watchdog.ranks.hosts[watchdog.rank], watchdog.ranks.node_of(watchdog.rank)
    defaults = {name: value for name, value in DEFAULTS.items() if name not in os.environ}
    os.environ.update(defaults | watchdog.member.network | network.triton_cache(os.environ))

    device, info = devices.pick(accelerator, host, node.index(watchdog.rank), len(node))
    os.environ["DS_ACCELERATOR"] = device.type  # otherwise DeepSpeed guesses the device when it is imported
    if own_script and device.type == "cpu":  # otherwise accelerate would let each rank train alone
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")

    workers, threads = devices.split_cpus(workers, device.type == "cuda", len(node), os.environ)
    if device.type == "cuda":
        affinity.bind(device.index, len(node), workers + threads)
    # Even with an unchanged count, set_num_threads() makes MKL run small matrix products in parallel, which
    # slows a step by a tenth.
    if "OMP_NUM_THREADS" not in os.environ and threads != torch.get_num_threads():
        torch.set_num_threads(threads)

    patches.let_loader_workers_ignore_signals()
    # In a user's script the watchdog cannot always tell a hang from work, so torch's timeout must end one.
    patches.set_default_timeout(
        timedelta(seconds=max(SLOW_WORK, watchdog.timeout) + 600) if own_script else LIBRARY_TIMEOUT
    )
    interface = os.environ["GLOO_SOCKET_IFNAME"].partition(",")[0]
    return Hardware(device, info, backend or devices.backend_for(device), workers, interface)


def export_rendezvous(watchdog: Watchdog) -> object:
    """Set the variables that torchrun would. Returns rank 0's store, which must be kept alive."""
    rank, hosts, address = watchdog.rank, watchdog.ranks.hosts, os.environ["MASTER_ADDR"]
    node = watchdog.ranks.node_of(rank)
    place = {"RANK": rank, "WORLD_SIZE": len(hosts), "LOCAL_RANK": node.index(rank)}
    place["LOCAL_WORLD_SIZE"] = len(node)
    listener = None
    if rank == 0:
        listener = socket.create_server((address if len(node) == len(hosts) else "", 0), backlog=4096)
    port = listener.getsockname()[1] if listener else watchdog.announce("port", 0)
    # Set the variables before starting the store. The store's thread may read the environment whenever a rank
    # connects, and glibc's getenv() can crash if another thread adds a variable at that moment.
    os.environ.update({name: str(value) for name, value in (place | {"MASTER_PORT": port}).items()})
    if not listener:
        return None
    # init_process_group() makes a second store on this port, which multi_tenant allows.
    options: dict[str, Any] = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, **options)
    watchdog.announce("port", port)
    return store
