"""Tell Lightning about a job that is joined already."""

import logging
import os
import warnings
from typing import Any

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins.environments import ClusterEnvironment

from multinode.cluster.job import Job, parts_of


def placement(job: Job) -> dict[str, Any]:
    """The Trainer's arguments that say where this rank is."""
    devices = [job.device.index] if sees_one_gpu(job) else len(parts_of(job).group.node)
    return {"plugins": [JobEnvironment(job)], "devices": devices, "num_nodes": len(job.nodes)}


def sees_one_gpu(job: Job) -> bool:
    """Whether the launcher hides the GPUs of the node's other ranks."""
    parts = parts_of(job)
    return 0 < parts.hardware.info.visible < len(parts.group.node)


class JobEnvironment(ClusterEnvironment):
    """Gives Lightning the job's ranks. Guessing from Slurm's variables, it can hang at "MEMBER: 1/4"."""

    creates_processes_externally = True

    def __init__(self, job: Job) -> None:
        self.job = job
        parts_of(job).group.open()  # Lightning keeps a process group that exists

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self.job.world_size

    def global_rank(self) -> int:
        return self.job.rank

    def local_rank(self) -> int:
        return 0 if sees_one_gpu(self.job) else self.job.local_rank  # Lightning indexes its GPUs by this

    def node_rank(self) -> int:
        return next(node for node, ranks in enumerate(self.job.nodes) if self.job.rank in ranks)

    # Ignore what Lightning computes, since it assumes equal nodes with consecutive ranks.
    def set_world_size(self, size: int) -> None: ...

    def set_global_rank(self, rank: int) -> None: ...


def quiet() -> None:
    """Drop Lightning's tips and banners."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
    warnings.filterwarnings("ignore", message="GPU available but not used")
