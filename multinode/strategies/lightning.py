"""What lightning_train.py asks of a strategy, and how Lightning is told of a job that is joined already."""

import logging
import warnings
from typing import Any

import lightning as L
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.vanilla import clip
from multinode.tasks.model import Model


class Base(ParallelStrategy):
    """Goes in front of one of Lightning's own strategies."""

    grad_norm: Tensor  # of all ranks' gradient before clipping; known once the optimizer has stepped

    def __init__(self, model: Model, job: Job, **options: Any) -> None:
        super().__init__(**options)
        self.trained, self.job = model, job
        self.cluster_environment = Environment(job)
        # Lightning looks its device up by local rank, which is wrong when the launcher shows us just one.
        self.parallel_devices = [job.device] * len(job.node)

    def build(self) -> None:
        """Make the weights. Called from configure_model()."""
        self.trained.materialize(self.job.device)

    def make_state(self) -> State:
        return State(self.trained, self.optimizers[0])

    def clip_gradients(self, max_norm: float) -> None:
        self.grad_norm = clip(self.trained.parameters(), max_norm)

    def _configure_launcher(self) -> None:
        """Every rank is running already."""

    def teardown(self) -> None:
        """Lightning would copy the model and the optimizer to the CPU, where a large one may not fit."""


class Environment(ClusterEnvironment):
    """Left to guess from Slurm's variables, Lightning can wait for ever at "MEMBER: 1/4"."""

    creates_processes_externally = True
    main_address, main_port = "", 0  # the process group exists, so nothing connects to these

    def __init__(self, job: Job) -> None:
        self.job = job

    @staticmethod
    def detect() -> bool:
        return False

    def world_size(self) -> int:
        return self.job.world_size

    def global_rank(self) -> int:
        return self.job.rank

    def local_rank(self) -> int:
        return self.job.local_rank

    def node_rank(self) -> int:
        return self.job.nodes.index(self.job.node)

    # Lightning's own arithmetic assumes equal nodes with consecutive ranks.
    def set_world_size(self, size: int) -> None: ...

    def set_global_rank(self, rank: int) -> None: ...


def quiet() -> None:
    """Drop Lightning's tips and banners. The plan says it all once."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
    warnings.filterwarnings("ignore", message="GPU available but not used")


def take_over(trainer: L.Trainer, steps_done: int) -> None:
    """Three things that Lightning has no argument for."""
    loop: Any = trainer.fit_loop.epoch_loop
    # We load the checkpoint ourselves, so global_step would start again at 0.
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = steps_done
    # Its handler for TERM calls a collective, which deadlocks if the rank was inside another one.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # To spread that signal, it would broadcast and wait for the GPU before every batch.
    loop._broadcast_sigterm_tensor = lambda: None
