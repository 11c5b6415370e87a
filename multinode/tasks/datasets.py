"""Get a task's datasets, and check them before anything is written."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from multinode.cluster.job import Job, parts_of
from multinode.data import seed_everything
from multinode.errors import InputError
from multinode.tasks import Task
from multinode.tasks.loading import blame, where


def load_datasets(task: Task, job: Job, seed: int) -> tuple[Any, Any]:
    """The training set and the validation set. Only rank 0 prepares them."""
    job.mark("preparing data", slow=True)
    with blame(type(task)):
        job.once(task.prepare)
        torch.manual_seed(seed_everything(seed))  # so that every rank makes the same random split
        sets = task.datasets()
        if not isinstance(sets, tuple | list) or len(sets) != 2:
            raise InputError(f"{where(task.datasets)}: datasets() must return (training, validation)")
        for name, dataset in zip(("training", "validation"), sets, strict=True):
            check(dataset, f"{where(task.datasets)}: the {name} set")
    compare_sizes(job, [size(dataset) for dataset in sets])
    job.mark("building the model", slow=True)
    return sets[0], sets[1]


def load_to_predict(task: Task, job: Job, data: Path, seed: int) -> Any:
    """Rank 0 goes first, so that the others find whatever it has listed or cached."""

    def load() -> Any:
        torch.manual_seed(seed_everything(seed))
        with blame(type(task)):
            return task.dataset_to_predict(data)

    job.mark("preparing data", slow=True)
    dataset = load() if job.rank == 0 else None
    job.barrier()
    dataset = dataset if job.rank == 0 else load()
    check(dataset, f"{where(task.dataset_to_predict)}: the dataset of {data}")
    compare_sizes(job, [size(dataset)])
    return dataset


def compare_sizes(job: Job, ours: list[int | None]) -> None:
    for rank, sizes in enumerate(job.gather(ours)):
        if sizes != ours and job.rank == 0:
            raise InputError(
                f"{parts_of(job).group.ranks.name([rank])} sees {sizes} samples, and rank 0 {ours}"
            )


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def size(dataset: Any) -> int | None:
    return None if is_stream(dataset) else len(dataset)


def check(dataset: Any, name: str) -> None:
    if not is_stream(dataset) and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"{name} is a {type(dataset).__name__}. Return the dataset itself: one with __len__ and "
            "__getitem__, or an IterableDataset."
        )
    if size(dataset) == 0:
        raise InputError(f"{name} is empty")
