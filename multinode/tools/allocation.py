"""The doctor's test of an allocation: who is where, what NCCL chose, and how fast an all-reduce is."""

import os
import re
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from multinode.cluster.job import connect, parts_of
from multinode.cluster.watch.watchdog import Watchdog
from multinode.console import say, table


def test(watchdog: Watchdog, accelerator: str) -> list[str]:
    """Print the results from rank 0, and return the problems."""
    with tempfile.NamedTemporaryFile() as log:
        # NCCL tells its choice of transport only to its log.
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=log.name)
        job = connect(watchdog, accelerator)
        hardware, parts = parts_of(job).hardware, parts_of(job)
        parts.group.open()  # which also has NCCL connect
        ours = (
            transport(Path(log.name).read_text(errors="replace")) if job.backend == "nccl" else "gloo (TCP)"
        )
    places = job.gather(
        (job.rank, hardware.info.host, str(job.device), hardware.info.name, hardware.interface, ours)
    )

    tests = {f"inside {watchdog.ranks.hosts[ranks[0]]}": ranks for ranks in job.nodes}
    tests |= {"between nodes, one rank each": [ranks[0] for ranks in job.nodes]}
    groups = {name: ranks for name, ranks in tests.items() if len(ranks) > 1}
    if len(groups) > 1:
        groups["all ranks"] = list(range(job.world_size))
    speeds = {}
    for name, ranks in groups.items():  # a rank skips other groups, so all nodes are timed at once
        group = dist.new_group(ranks)
        job.mark(f"timing an all-reduce {name}")
        if job.rank in ranks:
            speeds[name] = bandwidth(group, len(ranks), job.device)
    speeds = {name: speed for share in job.gather(speeds) for name, speed in share.items()}

    if job.rank == 0:
        say("\n" + table([("rank", "host", "device", "model", "interface", "transport"), *places]))
        rows = [(name, f"{speeds[name] / 1e9:.2f} GB/s") for name in groups]
        say("\n".join(["", table([("all-reduce", "bus bandwidth"), *rows])]))
    parts.ending.summarize_with(lambda: "")
    job.finish()
    slow = [host for _, host, *_, chosen in places if chosen == "NCCL over Socket"]
    if slow and len(job.nodes) > 1 and any(Path("/sys/class/infiniband").glob("*")):
        return [f"NCCL fell back to sockets on {slow[0]}, which has InfiniBand. Is NCCL_IB_DISABLE set?"]
    if slow and len(job.nodes) > 1 and any(Path("/sys/class/cxi").glob("*")):
        return [f"NCCL or RCCL fell back to sockets on {slow[0]}. Its Slingshot needs the libfabric plugin."]
    return []


def transport(log: str) -> str:
    found = re.search(r"NCCL INFO Using network (.+)", log)
    return f"NCCL over {found[1].strip()}" if found else "NCCL, transport not logged"


def bandwidth(group: dist.ProcessGroup, ranks: int, device: torch.device) -> float:
    """The bus bandwidth in bytes per second, as nccl-tests defines it, which is comparable across sizes."""
    values = torch.zeros(2**26 if device.type == "cuda" else 2**21, device=device)
    seconds = []
    for _ in range(5):  # the first all-reduce is slower, since it also connects
        started = time.perf_counter()
        dist.all_reduce(values, group=group)
        values[0].item()  # waits for the GPU
        seconds.append(time.perf_counter() - started)
    return values.nbytes * 2 * (ranks - 1) / ranks / min(seconds)
