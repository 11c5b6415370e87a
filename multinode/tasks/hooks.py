"""What a task can opt in to, by inheriting from one of these as well: class Mine(Task, TensorParallel)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # --help must not wait for torch
    from torch import Tensor, nn


class TensorParallel:
    """Allows --tensor_parallel."""

    def tensor_plan(self, model: Any) -> dict[str, Any]:
        """The style of each module that is split, by name: one of torch's, or a key of tensor.STYLES."""
        raise NotImplementedError

    def tensor_divisors(self, model: Any) -> dict[str, int]:
        """The sizes that must divide among the ranks, such as {"--heads": 12}."""
        return {}


class PipelineParallel:
    """Allows --pipeline_parallel. These methods then take the place of loss()."""

    def pipeline_modules(self, model: Any) -> list[nn.Module]:
        """The model as a chain of modules. Each takes the one tensor that the one before it returned."""
        raise NotImplementedError

    def pipeline_input(self, batch: Any) -> Any:
        """The input of the first of the pipeline_modules()."""
        raise NotImplementedError

    def pipeline_loss(self, output: Any, batch: Any) -> Tensor:
        raise NotImplementedError


class OwnSchedule:
    def lr_factor(self, step: int, steps: int) -> float:
        """The share of the peak rate at a step, counted from 1, with any warm-up."""
        raise NotImplementedError


class ParameterGroups:
    def parameter_group(self, name: str) -> dict[str, Any]:
        """The optimizer's settings for one parameter, such as {"lr_scale": 0.1, "weight_decay": 0}."""
        raise NotImplementedError


class ExactMetrics:
    """For validation metrics that are not means over batches, such as F1 and AUROC."""

    def make_metrics(self) -> dict[str, Any]:
        """New objects of torchmetrics, by the names to log them under."""
        raise NotImplementedError

    def predictions(self, model: Any, batch: Any) -> tuple[Any, ...]:
        """The arguments for each metric's update(), such as the logits and the labels."""
        raise NotImplementedError


class GlobalBatch:
    """For a contrastive loss, or any that compares the samples of a batch. It rules out accumulation."""

    gathering: Any = None  # None outside a training run, where there is nothing to gather

    def gather_with(self, gathering: Any) -> None:
        self.gathering = gathering

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all data ranks, in the order of one process's batch. Gradients flow back to each."""
        return self.gathering.gather(rows) if self.gathering else rows


logged: dict[str, Any] = {}  # what the current forward pass has given to log()


def log(**values: Tensor | float) -> None:
    """Call this in loss(). Each value goes to the training lines, averaged over the step as the loss is."""
    logged.update(values)
