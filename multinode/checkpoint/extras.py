"""The small entries of a state, saved whole: schedulers, scalers, counters, optimizers' settings."""

import argparse
import io
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path, PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from multinode.checkpoint.packing import checksum
from multinode.checkpoint.state import (
    Loose,
    OptimizerState,
    PerRank,
    Sharded,
    State,
    Weights,
    is_plain_tensor,
)
from multinode.cluster.job import Job
from multinode.errors import InputError

SHARED = "extra.pt"
# The classes of a script's parsed arguments, which load without running code. PosixPath has two names, since
# Python 3.13 moved it.
ARGUMENTS: list[Any] = [argparse.Namespace, SimpleNamespace]
ARGUMENTS += [(PosixPath, "pathlib.PosixPath"), (PosixPath, "pathlib._local.PosixPath")]


def files(state: State, entries: Mapping[str, Sharded], job: Job, by_rank: bool) -> dict[str, bytes]:
    """What this rank writes, by file name. With `by_rank`, that includes each entry in which ranks differ."""
    own = {entry: dump(value.value) for entry, value in state.items() if isinstance(value, PerRank)}
    shared = dump_shared(state, entries) if by_rank or job.rank == 0 else {}
    shared |= {key: dump_metric(metric) for key, metric in metrics(entries).items()} if by_rank else {}
    differing = set()
    if by_rank and job.world_size > 1:
        values = shared | {entry: value.detach() for entry, value in state.items() if is_plain_tensor(value)}
        sums = job.gather({entry: checksum(value) for entry, value in values.items()})
        differing = {entry for rank in sums for entry, _ in rank.items() ^ sums[0].items()}
        own |= {entry: value for entry, value in values.items() if entry in differing}
    found = {f"rank_{job.rank}.pt": serialize(own)} if own or differing else {}
    return found | ({SHARED: serialize(shared)} if job.rank == 0 else {})


def dump_shared(state: State, entries: Mapping[str, Sharded]) -> dict[str, Any]:
    return {entry: dump(entries.get(entry, v)) for entry, v in state.items() if not isinstance(v, PerRank)}


def dump(value: Any) -> Any:
    if isinstance(value, OptimizerState):
        return [
            {key: item for key, item in group.items() if key != "params" and is_data(item)}
            for group in value.param_groups
        ]
    if isinstance(value, Weights):
        return {name: module.get_extra_state() for name, module in with_extra_state(value).items()}
    if isinstance(value, Sharded):
        return None
    return value.state_dict() if hasattr(value, "state_dict") else value


def is_data(setting: Any) -> bool:
    """A setting that is code, such as a function, is not saved. The script sets it again when it resumes."""
    plain = Tensor | np.generic | int | float | str | torch.dtype | None
    return all(isinstance(leaf, plain) for leaf in tree_leaves(setting))


def with_extra_state(model: Weights) -> dict[str, nn.Module]:
    plain = nn.Module.get_extra_state
    return {
        name: module for name, module in model.modules.items() if type(module).get_extra_state is not plain
    }


def metrics(entries: Mapping[str, Sharded]) -> dict[str, Any]:
    """The torchmetrics modules in the state. Their sums are not in state_dict(), and differ between ranks."""
    models = {entry: model for entry, model in entries.items() if isinstance(model, Weights)}
    found = {f"{e}.{name}": module for e, model in models.items() for name, module in model.modules.items()}
    return {key: module for key, module in found.items() if hasattr(type(module), "metric_state")}


def dump_metric(metric: Any) -> dict[str, Any]:
    return {**metric.metric_state, "_update_count": metric.update_count}  # the count has no public setter


def serialize(values: dict[str, Any]) -> bytes:
    """Refuse now what torch.load(weights_only=True) would refuse when the run is resumed."""
    buffer = io.BytesIO()
    try:
        torch.save(tree_map_only(np.generic, lambda number: number.item(), values), buffer)
        read(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, TypeError, AttributeError) as error:
        if len(values) > 1:
            for entry in values:
                serialize({entry: values[entry]})
        raise InputError(
            f"cannot save '{next(iter(values))}', which holds {culprit(error)}. A checkpoint "
            "takes tensors, numbers, text, plain lists and dicts, or what torch's add_safe_globals() allows."
        ) from None
    return buffer.getvalue()


def culprit(error: Exception) -> str:
    found = re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", str(error))
    return found[1] or found[2] if found else str(error)


def unloadable(file: Path, weights_only: bool | None) -> str | None:
    """Name the object that torch.load() would refuse in a library's file, if any. No tensor is read."""
    try:
        if zipfile.is_zipfile(file):
            torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError as error:
        return culprit(error)
    return None


def read(file: Path | io.BytesIO) -> dict[str, Any]:
    # On exit, safe_globals() removes its classes from torch's list, so omit any that the script has added.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([kind for kind in ARGUMENTS if kind not in allowed]):
        values: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    return values


def shared(folder: Path) -> dict[str, Any]:
    return read(folder / SHARED) if (folder / SHARED).exists() else {}  # format 1 may have none


def of_rank(folder: Path, rank: int) -> tuple[dict[str, Any], int]:
    """The contents of this rank's file, and how many ranks saved one. Added ranks reuse a lower rank's."""
    ranks = len(list(folder.glob("rank_*.pt")))
    return read(folder / f"rank_{rank % ranks}.pt") if ranks else {}, ranks


def restore(
    state: State, entries: Mapping[str, Sharded], folder: Path, job: Job, param_groups: bool
) -> set[str]:
    """Restore the small entries. Returns those whose per-rank values are lost to a new world size."""
    saved, (own, ranks) = shared(folder), of_rank(folder, job.rank)
    if ranks == job.world_size:
        saved |= own
    elif marked := [entry for entry, value in state.items() if isinstance(value, PerRank) and value.restored]:
        raise InputError(
            f"{folder} has the state of '{marked[0]}' for {ranks} ranks, and this job has {job.world_size}. "
            "State that is kept per rank resumes only on as many ranks as saved it."
        )
    filled = {chunk.tensor.data_ptr() for value in entries.values() for chunk in value.chunks()}
    for entry, value in state.items():
        if isinstance(value, PerRank) and not value.restored:
            continue
        target = value.value if isinstance(value, PerRank) else entries.get(entry, value)
        if isinstance(target, OptimizerState):
            set_param_groups(target, saved.get(entry) if param_groups else None)
        elif isinstance(target, Loose) and entry in own and ranks == job.world_size:
            state[entry] = load_into(value, saved[entry], set())
        elif isinstance(target, Weights):
            for name, module in with_extra_state(target).items():
                if name in saved.get(entry, {}):
                    module.set_extra_state(saved[entry][name])
        elif isinstance(target, Sharded) or (entry not in saved and getattr(target, "optional", False)):
            continue
        elif entry not in saved:
            raise InputError(f"{folder} has no '{entry}'. Add a new entry to the state after restore().")
        elif hasattr(target, "load_state_dict"):
            target.load_state_dict(saved[entry])
        else:
            loaded = load_into(target, saved[entry], filled)
            state[entry] = PerRank(loaded) if isinstance(value, PerRank) else loaded
    for key, metric in metrics(entries).items():
        for name, value in saved.get(key, {}).items():
            setattr(metric, name, tree_map_only(Tensor, lambda one: one.to(metric.device), value))  # noqa: B023
    differed = own.keys() & saved.keys() if ranks != job.world_size else set()
    return {key.partition(".")[0] if key not in state else key for key in differed}


def load_into(target: Any, saved: Any, filled: set[int]) -> Any:
    """Change lists, dictionaries, sets and tensors in place, since the script may hold references to them.

    `filled` has the addresses that are already restored. A target at such an address is replaced, not
    overwritten.
    """
    is_tensor = isinstance(target, Tensor) and isinstance(saved, Tensor)
    address = target.data_ptr() if is_tensor else id(target)
    taken = address in filled
    filled.add(address)
    if is_tensor:
        if taken or (target.shape, target.dtype) != (saved.shape, saved.dtype):
            return saved.to(target.device)
        target.detach().copy_(saved)
    elif taken:
        return saved
    elif isinstance(target, dict) and isinstance(saved, dict):
        loaded = {key: load_into(target.get(key), item, filled) for key, item in saved.items()}
        target.clear()
        target.update(loaded)
    elif isinstance(target, list | tuple) and isinstance(saved, type(target)):
        items = [load_into(old, new, filled) for old, new in zip(target, saved, strict=False)]
        items += saved[len(target) :]
        if isinstance(target, tuple):
            return tuple(items)
        target[:] = items
    elif isinstance(target, set) and isinstance(saved, set):
        target.clear()
        target.update(saved)
    else:
        return saved
    return target


def refuse_copies(entry: str, value: Any) -> None:
    """Refuse an optimizer's state_dict() or DTensors, since loading them may not reach the live object."""
    if isinstance(value, dict | list | tuple):
        is_optimizers = isinstance(value, dict) and value.keys() == {"state", "param_groups"}
        if is_optimizers or any(isinstance(leaf, DTensor) for leaf in tree_leaves(value)):
            raise InputError(
                f"cannot save '{entry}', which holds an optimizer's state_dict() or sharded tensors. Put the "
                "optimizer or the module itself in the state."
            )


def set_param_groups(optimizer: OptimizerState, saved: list[dict[str, Any]] | None) -> None:
    if saved and len(saved) != len(optimizer.param_groups):
        raise InputError(
            f"the checkpoint's optimizer has {len(saved)} parameter groups, and this one has "
            f"{len(optimizer.param_groups)}. Make the same groups before resuming. In your own loop, "
            "param_groups=False keeps the present settings."
        )
    for group, settings in zip(optimizer.param_groups, saved or [], strict=False):
        group.update(settings)
