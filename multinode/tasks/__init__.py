"""What is trained: a model, its data and its loss. A task knows nothing of ranks or strategies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

from multinode.files import replacing

if TYPE_CHECKING:  # --help must not wait for torch
    from torch import Tensor, nn
    from torch.optim import Optimizer


def flag(default: Any, help: str, **limits: Any) -> Any:
    """A dataclass field with a line of help, and any of the limits at_least, at_most, above and below."""
    return field(default=default, metadata={"help": help, **limits})


@dataclass_transform(kw_only_default=True)
@dataclass
class Task:
    """Subclass this, with the first three methods at least. Annotated fields become flags."""

    unused_parameters: ClassVar[bool] = False  # whether a step may leave some parameters without a gradient
    perplexity: ClassVar[bool] = False  # whether to report exp(validation loss)
    pretrained: ClassVar[bool] = False  # whether to validate before the first step too, as step 0

    def __init_subclass__(cls) -> None:
        dataclass(cls, kw_only=True)

    def build_model(self) -> nn.Module:
        raise NotImplementedError

    def datasets(self) -> tuple[Any, Any]:
        """The training and validation sets: anything with __len__ and __getitem__, or IterableDatasets."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> Tensor:
        """The mean over the batch, which is on the model's device already."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Download or convert data. Runs once per job, before any other method."""

    def collate(self, samples: list[Any]) -> Any:
        from torch.utils.data import default_collate

        return default_collate(samples)

    def tokens(self, batch: Any) -> int | None:
        """The number of tokens that this batch's loss is averaged over. None if it is over samples."""
        return None

    def metrics(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """More means over a validation batch, such as accuracy. They are weighted as the loss is."""
        return {}

    def optimizer(self, groups: list[dict[str, Any]], lr: float) -> Optimizer | None:
        """Your own optimizer over these groups, which carry their weight decay. None for AdamW."""
        return None

    def blocks(self, model: Any) -> list[nn.Module]:
        """The parts to shard and to recompute one by one. By default, those in ModuleLists or stages."""
        from multinode.tasks.blocks import in_module_lists, in_stages

        return in_module_lists(model) or in_stages(model)

    def initialize(self, name: str, module: Any) -> None:
        """Fill this module's own parameters and buffers, not its children's.

        With this method the model is built in parts, so no process ever has to hold all of it.
        """
        raise NotImplementedError

    def flops_per_token(self, parameters: int) -> float | None:
        """The FLOPs of the forward and the backward pass together, from which MFU is computed."""
        return None

    def describe(self, model: Any, dry_run: bool) -> list[str]:
        """Lines to print under the plan, such as what was left out of the data. A dry run may show more."""
        return []

    def data_files(self) -> Sequence[Path]:
        """The files that the data come from. A resumed run checks them, besides some of the samples."""
        return []

    def classes(self) -> list[str] | None:
        """The names of the classes, in the order of their labels. They are stored with the run."""
        return None

    def use_classes(self, names: list[str]) -> None:
        """Take a stored run's classes, for an export or predictions that do without the training data."""

    def predict(self, model: Any, batch: Any) -> dict[str, Any]:
        """The columns of `multinode predict`. Each is a tensor or a list with one entry for each sample."""
        raise NotImplementedError

    def dataset_to_predict(self, data: Path) -> Any:
        """The samples at the --data of `multinode predict`. An attribute `ids`, if any, names the rows."""
        raise NotImplementedError

    @classmethod
    def exports_plain_weights(cls, stored: dict[str, Any]) -> bool:
        """Whether export() only writes the state_dict of this stored run, so that no task need be made."""
        return not defines(cls, "export")

    def export(self, weights: dict[str, Tensor], path: Path) -> Path:
        """Write the trained weights for `multinode export`, and return where they went."""
        from safetensors.torch import save_file

        path = path if path.suffix == ".safetensors" else path / "model.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            save_file(weights, partial, metadata={"format": "pt"})
        return path


def defines(task: Task | type[Task], method: str) -> bool:
    """Whether the task has its own version of a method."""
    return getattr(task if isinstance(task, type) else type(task), method) is not getattr(Task, method)
