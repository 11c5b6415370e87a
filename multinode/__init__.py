"""Train a PyTorch model on several nodes. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from multinode import packages
from multinode.errors import InputError
from multinode.tasks import Task, flag
from multinode.tasks.hooks import (
    ExactMetrics,
    GlobalBatch,
    OwnSchedule,
    ParameterGroups,
    PipelineParallel,
    TensorParallel,
    log,
)

if TYPE_CHECKING:
    from multinode import strategies
    from multinode.checkpoint import Checkpoints, PerRank
    from multinode.cluster.job import Job
    from multinode.cluster.joining import join
    from multinode.cluster.signals import ignore_signals
    from multinode.data import Batches, StepSampler
    from multinode.epochs import Epochs
    from multinode.metrics import Metrics

__all__ = ["join", "Job", "ignore_signals", "Checkpoints", "PerRank", "Batches", "StepSampler", "Metrics"]
__all__ += ["Task", "flag", "InputError", "strategies", "log", "TensorParallel", "PipelineParallel"]
__all__ += ["OwnSchedule", "ParameterGroups", "ExactMetrics", "GlobalBatch", "Epochs"]
HOMES = {"join": "cluster.joining", "Job": "cluster.job", "ignore_signals": "cluster.signals"}
HOMES |= {"Checkpoints": "checkpoint", "PerRank": "checkpoint", "Metrics": "metrics"}
HOMES |= {"Batches": "data", "StepSampler": "data", "Epochs": "epochs"}


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module("multinode.strategies")
    if name not in HOMES:
        raise AttributeError(f"module 'multinode' has no attribute '{name}'")
    if name not in ("join", "ignore_signals"):  # join() checks once it knows which rank should say so
        packages.require(f"multinode.{name}", "torch", *["safetensors"] * (name in ("Checkpoints", "Epochs")))
    return getattr(importlib.import_module(f"multinode.{HOMES[name]}"), name)
