"""Work out a process's rank from its launcher. Lightning, DeepSpeed and Horovod get their ranks from us."""

import contextlib
import ctypes
import os
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from multinode.cluster import slurm
from multinode.errors import InputError

MONITOR = "multinode run"  # the launcher of a script that has a monitor as its parent


@dataclass
class Place:
    """What the launcher says about this process. Nodes and local ranks come from the rendezvous."""

    launcher: str = "python"
    order: tuple[int, int] = (0, 0)  # ranks are assigned by sorting the processes on this key
    world_size: int = 1
    masters: list[str] = field(default_factory=lambda: ["127.0.0.1"])  # where rank 0 may be
    port: int = 0
    job: str = ""  # keeps a rank from joining another job on the same port
    expected_hosts: list[str] = field(default_factory=list)  # a host once for each of its ranks, if known
    reports: bool = True  # whether this process prints errors for its node when rank 0 cannot
    rank_per_gpu: bool = False  # whether tasks start a rank per GPU; world_size then counts the tasks
    # In a rank that a Slurm task has spawned: the node's name and its number of ranks.
    node_ranks: tuple[str, int] | None = None

    @property
    def is_rank_0(self) -> bool:
        return self.order == (0, 0)

    @property
    def ports(self) -> list[int]:
        """Rank 0 listens on the first of these that is free."""
        return [self.port, *(20000 + (self.port + 1237 * attempt) % 10000 for attempt in range(1, 6))]


def detect(env: Mapping[str, str]) -> Place:
    # The innermost launcher counts: under `srun torchrun`, Slurm's variables describe torchrun itself.
    if "RANK" in env or "NODE_RANK" in env:
        return from_torch_variables(env)
    if "OMPI_COMM_WORLD_RANK" in env:
        return from_mpirun(env)
    return from_srun(env) if slurm.is_task(env) else Place()


def from_torch_variables(env: Mapping[str, str]) -> Place:
    """torchrun, our own local processes, or variables set by hand."""
    name = "RANK" if "RANK" in env else "NODE_RANK"
    for needed in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not env.get(needed):
            raise InputError(f"{name} is set but {needed} is not. Set it on every node, or unset {name}.")
    position, world_size, local_rank = number(env, name), number(env, "WORLD_SIZE"), number(env, "LOCAL_RANK")
    if position >= world_size:
        raise InputError(f"{name}={position} must be below WORLD_SIZE={world_size}, the number of processes")
    if name == "RANK":
        launcher, order = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "environment", (position, 0)
    else:  # with no LOCAL_RANK, this process has yet to start its node's ranks
        launcher, order = "nodes" if "LOCAL_RANK" in env else "NODE_RANK", (position, local_rank)
    reports = local_rank == 0 or sum(order) == 1
    job = env.get("TORCHELASTIC_RUN_ID", "")
    return Place(launcher, order, world_size, [env["MASTER_ADDR"]], port(env, 0), job, reports=reports)


def from_mpirun(env: Mapping[str, str]) -> Place:
    rank, world_size = number(env, "OMPI_COMM_WORLD_RANK"), number(env, "OMPI_COMM_WORLD_SIZE")
    job = env.get("PMIX_NAMESPACE", "")
    if env.get("MASTER_ADDR"):
        masters = [env["MASTER_ADDR"]]
    elif number(env, "OMPI_COMM_WORLD_LOCAL_SIZE") == world_size:
        masters = ["127.0.0.1"]
    elif "SLURM_JOB_NODELIST" in env:
        masters = slurm.hostnames(env["SLURM_JOB_NODELIST"])
    else:
        raise InputError("mpirun does not say where rank 0 is. Add -x MASTER_ADDR=<rank 0's host>.")
    reports = number(env, "OMPI_COMM_WORLD_LOCAL_RANK") == 0 or rank == 1
    return Place(
        "mpirun", (rank, 0), world_size, masters, port(env, zlib.crc32(job.encode())), job, [], reports
    )


def from_srun(env: Mapping[str, str]) -> Place:
    rank, hosts = number(env, "SLURM_PROCID"), slurm.task_hosts(env)
    job, step = number(env, "SLURM_JOB_ID"), number(env, "SLURM_STEP_ID")
    # Rank 0 is usually on the allocation's first node, but `srun --nodelist` or --distribution can move it.
    # So if MASTER_ADDR is unset or names that first node, all nodes of the step are tried. Any other
    # MASTER_ADDR was set by the user, and is used as it is.
    masters, master = list(dict.fromkeys(hosts)), env.get("MASTER_ADDR")
    if master and master != slurm.hostnames(env["SLURM_JOB_NODELIST"])[0]:
        masters = [master]
    else:  # on some sites, a node has another name on the network that the nodes share
        masters = [name + env.get("MULTINODE_HOST_SUFFIX", "") for name in masters]
    place = Place(
        "srun", (rank, 0), number(env, "SLURM_STEP_NUM_TASKS"), masters, port(env, job + 997 * step)
    )
    place.job, place.expected_hosts = f"{job}.{step}", hosts
    place.rank_per_gpu = bool(env.get("MULTINODE_RANK_PER_GPU"))
    place.reports = number(env, "SLURM_LOCALID") == 0 or rank == 1
    if number(env, "MULTINODE_NODE_RANKS"):  # a task has started this rank, as ranks_on_node() says
        place.order = rank, number(env, "LOCAL_RANK")
        place.reports = sum(place.order) == 1 or place.reports and place.order[1] == 0
        place.node_ranks = env["SLURMD_NODENAME"], number(env, "MULTINODE_NODE_RANKS")
    return place


def port(env: Mapping[str, str], job: int) -> int:
    # Jobs that share a node get different ports, all below those that Linux hands out (32768 and up).
    chosen = number(env, "MASTER_PORT") if env.get("MASTER_PORT") else 20000 + job % 10000
    if not 0 < chosen < 65536:
        raise InputError(f"MASTER_PORT={chosen} is not a port: use 1024 to 65535")
    return chosen


def number(env: Mapping[str, str], name: str) -> int:
    if not env.get(name, "0").isdecimal():
        raise InputError(f"{name}={env[name]!r} is not a whole number")
    return int(env.get(name, "0"))


def ranks_on_node(place: Place, devices: int | None, env: Mapping[str, str]) -> int | None:
    """How many ranks this node runs under our sbatch scripts: one per GPU, whatever the task count.

    Returns None if each task is already one rank.
    """
    if place.node_ranks or not place.rank_per_gpu:
        return None
    tasks, gpus = place.expected_hosts.count(env["SLURMD_NODENAME"]), number(env, "SLURM_GPUS_ON_NODE")
    # For --gpus=8 --ntasks=8, Slurm may put seven tasks on one node of four GPUs. Three then have no work.
    misplaced = 0 < gpus < tasks and place.world_size <= slurm.gpus_in_all(env)
    ranks = gpus if misplaced and not devices else max(tasks, devices or gpus)
    return ranks if ranks != tasks else None


def share_of_task(ranks: int, place: Place, env: Mapping[str, str]) -> int:
    """How many of a node's ranks this task starts."""
    tasks = place.expected_hosts.count(env["SLURMD_NODENAME"])
    return len(range(number(env, "SLURM_LOCALID"), ranks, tasks))


def processes_to_start(place: Place, devices: int | None, accelerator: str, env: Mapping[str, str]) -> int:
    """How many ranks this process must start: 1 if a launcher has started them already."""
    if place.rank_per_gpu:
        return 1
    if place.launcher == "srun" and number(env, "WORLD_SIZE") not in (0, place.world_size):
        raise InputError(
            f"srun started {place.world_size} tasks, but the job expects WORLD_SIZE={env['WORLD_SIZE']}. "
            "Give srun that many --ntasks, or unset WORLD_SIZE."
        )
    if place.launcher == "srun" and place.world_size == 1:
        return devices or 1
    if place.launcher not in ("python", "NODE_RANK"):
        return 1
    if devices or accelerator == "cpu":
        return devices or 1
    return max(1, count_gpus())


def count_gpus() -> int:
    """Ask NVIDIA's driver, which answers in a fraction of the time that it takes to import torch."""
    if os.path.exists("/dev/kfd"):  # AMD's driver
        import torch

        return torch.cuda.device_count()
    count = ctypes.c_int(0)
    with contextlib.suppress(OSError):  # there is no driver
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def refuse_idle_nodes(place: Place, nodes: int | None, env: Mapping[str, str], advice: str = "") -> None:
    if place.launcher == "python" and nodes not in (None, 1):
        raise InputError(f"--nodes={nodes}, but plain python runs on 1 node. Use sbatch or srun.")
    if place.launcher == "python" and nodes is None and number(env, "SLURM_JOB_NUM_NODES") > 1:
        raise InputError(
            f"the job has {env['SLURM_JOB_NUM_NODES']} nodes, but this process was not started by srun, "
            f"so all but one would idle. Put srun in front{advice}."
        )


def check_layout(
    hosts: Sequence[str], place: Place, nodes: int | None, devices: int | None, env: Mapping[str, str]
) -> list[str]:
    """Refuse a node or device count that disagrees with the ranks that arrived. Returns any warnings."""
    counts = Counter(hosts)
    if nodes not in (None, len(counts)):
        raise InputError(
            f"--nodes={nodes}, but the launcher gave {len(counts)} ({', '.join(counts)}). "
            f"Request the nodes from Slurm: sbatch --nodes={nodes} vanilla.sh ..."
        )
    if place.launcher in ("srun", "torchrun", "mpirun", MONITOR) and devices not in (None, *counts.values()):
        raise InputError(
            f"devices={devices}, but {place.launcher} started {counts[hosts[0]]} on {hosts[0]}. "
            "Leave it out, and ask the launcher for the number that you want."
        )
    allocated = number(env, "SLURM_JOB_NUM_NODES") - number(env, "MULTINODE_SPARE_NODES")
    if nodes is None and allocated > len(counts):
        return [f"Warning: the job has {allocated} nodes, and only {len(counts)} of them will train."]
    return []
