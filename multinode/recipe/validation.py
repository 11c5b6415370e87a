"""One validation of a run: its batches, its means and exact metrics, and the same for the average weights."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from multinode.checkpoint import load
from multinode.data import Batch
from multinode.errors import InputError
from multinode.metrics import Means
from multinode.recipe import best
from multinode.tasks import gathering
from multinode.tasks.hooks import ExactMetrics
from multinode.tasks.module import PREDICTIONS

if TYPE_CHECKING:
    from multinode.recipe.run import Run


class Validation:
    """Loop over it, add() what the model returns for each batch, and take the result(). Then close() it."""

    def __init__(self, run: "Run") -> None:
        self.run, self.job, self.task = run, run.job, run.task
        self.prefixes = ["val_", "val_ema_"] if run.ema else ["val_"]
        self.is_best = False  # by --keep_best

    def __len__(self) -> int:
        return self.run.val_batches.passes(self.run.flags.eval_samples) * len(self.prefixes)

    def __iter__(self) -> Iterator[Batch]:
        run, task = self.run, self.task
        self.scores: dict[str, tuple[Means, dict[str, Any]]] = {}
        for prefix in self.prefixes:
            self.means = Means(task.perplexity)
            self.exact = task.make_metrics() if isinstance(task, ExactMetrics) else {}
            self.scores[prefix] = self.means, self.exact
            for metric in self.exact.values():
                metric.to(self.job.device)
            if run.ema and prefix == "val_ema_":
                if run.flags.eval_only and run.init_from and run.init_from.is_dir():
                    load.read_entries({"ema": run.ema}, run.init_from)
                run.ema.swap(True)
            for batch in run.val_batches.each_once(run.flags.eval_samples):
                gathering.current.padding = not batch.weight
                yield batch

    def add(self, values: Mapping[str, Any], weight: float) -> None:
        """Padding has weight 0."""
        self.means.add({name: value for name, value in values.items() if name != PREDICTIONS}, weight)
        # The other ranks of a tensor group have the same samples.
        if weight and self.job.rank % self.run.layout.tensor == 0:
            for metric in self.exact.values():
                metric.update(*map(in_fp32, values[PREDICTIONS]))

    def close(self) -> None:
        gathering.current.padding = None
        if self.run.ema:
            self.run.ema.swap(False)

    def result(self) -> dict[str, float]:
        """Over all ranks, as val_loss and so on."""
        self.close()
        row: dict[str, float] = {}
        for prefix, (means, exact) in self.scores.items():
            row |= {prefix + name.removeprefix("val_"): value for name, value in means.compute().items()}
            for name, metric in exact.items():
                row |= as_numbers(prefix + name, self.compute(metric))
        self.rank(row)
        return row

    def compute(self, metric: Any) -> Any:
        def gather(state: Tensor, group: object = None) -> list[Tensor]:
            # A rank that had only padding offers an empty float, which would turn whole numbers into floats.
            states = [one.to(state.device) for one in self.job.gather(state.cpu())]
            return [one for one in states if one.numel()] or states

        metric.dist_sync_fn = gather
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*was called before the ``update``")
            return metric.compute()

    def rank(self, row: dict[str, float]) -> None:
        """Tell the checkpoints this step's score."""
        wanted, checkpoints = self.run.flags.keep_best, self.run.checkpoints
        if not wanted or self.run.flags.eval_only:
            return
        if (name := best.parse(wanted)[0]) not in row:
            raise InputError(f"--keep_best={wanted}: there is no {name}. The metrics are {', '.join(row)}.")
        scores, score = checkpoints.folder.scores, best.score(wanted, row)
        self.is_best = self.job.step > 0 and score < min(scores.values(), default=math.inf)
        if self.is_best:
            scores[self.job.step] = score
            if self.job.rank == 0:
                checkpoints.saver.then(checkpoints.folder.link_best)


def in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def as_numbers(name: str, value: Any) -> dict[str, float]:
    """A metric may give a dictionary, or a number for each class."""
    if isinstance(value, Mapping):
        return {
            key: number for part in value for key, number in as_numbers(f"{name}_{part}", value[part]).items()
        }
    numbers = torch.as_tensor(value).flatten().tolist()
    return {
        name if len(numbers) == 1 else f"{name}_{place}": float(number)
        for place, number in enumerate(numbers)
    }
