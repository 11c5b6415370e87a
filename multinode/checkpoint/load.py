"""Find the newest checkpoint that is whole, and load it or another model's weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from multinode.checkpoint import extras, manifest, replicas, storage
from multinode.checkpoint.folder import CheckpointFolder
from multinode.checkpoint.state import (
    Loose,
    OptimizerState,
    Sharded,
    State,
    Weights,
    chunks_of,
    is_plain_tensor,
    number_prefix,
    own_copy,
    prefixed,
    sharded_entries,
    trained_chunks,
)
from multinode.cluster.job import Job, parts_of
from multinode.console import say
from multinode.errors import InputError, JobError


def newest(folder: CheckpointFolder, job: Job | None = None) -> tuple[int | None, dict[int, str]]:
    """The step of the newest whole checkpoint, and what is wrong with newer ones."""
    damaged: dict[int, str] = {}
    for step in reversed(job.once(folder.steps) if job else folder.steps()):
        if not (problem := damage(folder.at(step), job)):
            return step, damaged
        damaged[step] = problem
    if damaged:  # leave them in place, so that the next launch does not start from scratch
        problems = "; ".join(f"step_{step} is damaged ({problem})" for step, problem in damaged.items())
        raise JobError(f"no checkpoint in {folder.path} is usable: {problems}. Restore one from a backup.")
    return None, damaged


def damage(checkpoint: Path, job: Job | None) -> str | None:
    """What is wrong with a checkpoint, if anything. In a job, each rank checks a share of the files."""
    if not job:
        return manifest.damage(checkpoint)
    return next(filter(None, job.gather(manifest.damage(checkpoint, job.rank, job.world_size))), None)


def read_state(
    state: State, checkpoint: Path, job: Job, param_groups: bool = True, again: bool = False
) -> None:
    """All ranks call this together. `again` skips the warnings and checks that the first load has made."""
    parts = parts_of(job)
    saved = storage.contents(checkpoint) if parts.own_script else {}
    if saved:
        make_room(state, saved, extras.shared(checkpoint), job)
    read_entries(entries := sharded_entries(state), checkpoint, job if parts.own_script else None)
    lost = extras.restore(state, entries, checkpoint, job, param_groups)
    copies = [found for key in saved if (found := re.match(r"of_(\d+)_ranks\.\d+\.(\w*)", key))]
    if again or any(int(found[1]) == job.world_size for found in copies):
        return
    if names := sorted({*lost, *(found[2] for found in copies)} & state.keys()):
        job.say(f"Warning: {names} differed between the ranks that saved them. These all get rank 0's.")
    replicas.compare(parts.group, trained_chunks(entries), parts.own_script)


def make_room(state: State, saved: Mapping[str, Tensor], small: Mapping[str, Any], job: Job) -> None:
    """Adapt the state to what was saved: training may turn a number into a tensor or resize a buffer."""
    for entry, value in state.items():
        if isinstance(value, int | float | None) and f"{entry}.value" in saved:
            state[entry] = torch.zeros_like(saved[f"{entry}.value"], device=job.device)
        elif is_plain_tensor(value) and isinstance(small.get(entry), int | float):
            state[entry] = small[entry]
    for entry, model in sharded_entries(state).items():
        tensors = model.parameters if isinstance(model, Loose) else getattr(model, "buffers", {})
        resize({f"{entry}.{name}": tensor for name, tensor in tensors.items()}, saved, job)


def resize(tensors: Mapping[str, Tensor], saved: Mapping[str, Any], job: Job) -> None:
    for key, tensor in tensors.items():
        if is_plain_tensor(tensor) and is_plain_tensor(saved.get(key)) and saved[key].shape != tensor.shape:
            job.say(f"{key} gets the shape {tuple(saved[key].shape)}, which it had when it was saved.")
            tensor.data = tensor.new_empty(saved[key].shape)


def read_entries(entries: Mapping[str, Sharded], checkpoint: Path, job: Job | None = None) -> None:
    """With a `job`, a rank that saved its own copy of a tensor loads that copy and not the shared one."""
    saved, chunks, numbers = storage.contents(checkpoint), [], {}
    for entry, value in entries.items():
        if isinstance(value, Weights):
            check_fit(value, checkpoint, under(entry, saved), f"'{entry}'")
        value.before_loading(under(entry, saved))
        chunks += prefixed(entry, value.chunks())
        if isinstance(value, OptimizerState):
            numbers[value] = {
                key: torch.zeros_like(number, device="cpu")
                for key, number in under(number_prefix(entry), saved).items()
                if key.rpartition(".")[0] in value.parameters  # another optimizer's keys may share the prefix
            }
            for item in numbers[value].items():
                chunks += prefixed(number_prefix(entry), chunks_of(*item))
    if job:
        copies = [own_copy(chunk, job.rank, job.world_size) for chunk in chunks]
        chunks = [copy if copy.key in saved else chunk for chunk, copy in zip(chunks, copies, strict=True)]
    storage.read([chunk for chunk in chunks if chunk.key in saved], checkpoint)
    for optimizer, values in numbers.items():
        optimizer.set_numbers(values)
    for value in entries.values():
        value.after_loading()


def locate_weights(source: Path, job: Job | None = None) -> Path:
    """Resolve a file, a run folder or a checkpoint to the safetensors file or checkpoint to load."""
    if source.is_dir() and (source / "model.safetensors").exists():
        return source / "model.safetensors"
    if (source / manifest.NAME).exists():
        if problem := damage(source, job):
            raise InputError(f"{source} is damaged: {problem}")
        return source
    if source.is_dir():
        step, damaged = newest(folder := CheckpointFolder(source), job)
        if step is None:
            raise InputError(f"{source} is not a run folder with a checkpoint")
        if not job or job.rank == 0:
            for bad, problem in damaged.items():
                say(f"Warning: {folder.at(bad)} is damaged ({problem}), so step {step} is taken.")
        return folder.at(step)
    if not source.exists():
        raise InputError(f"{source} does not exist")
    return source


def weights_in(source: Path) -> dict[str, Tensor]:
    """The model's tensors in a checkpoint or a safetensors file, as meta tensors."""
    if source.is_dir():
        return under("model", storage.contents(source))
    try:
        with safe_open(source, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{source} is not a safetensors file: {error}") from None
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}


def check_fit(model: Weights, source: Path, tensors: Mapping[str, Tensor], what: str = "the model") -> None:
    """Refuse weights that belong to another model."""
    ours = model.shapes()
    saved = {model.tied.get(name, name): tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in ours | saved:
        if ours.get(name) != saved.get(name) and 0 not in ours.get(name, ()):
            raise InputError(
                f"{source} does not fit {what}: {name} is {saved.get(name, 'missing')} there, "
                f"and {ours.get(name, 'missing')} here"
            )


def load_weights(model: Weights, source: Path) -> None:
    if source.is_dir():
        return read_entries({"model": model}, source)
    check_fit(model, source, weights_in(source))
    with safe_open(source, "pt") as file:
        names = {model.tied.get(name, name): name for name in file.offset_keys()}
        for key, _, offsets, tensor in model.chunks():
            box = [slice(start, start + size) for start, size in zip(offsets, tensor.shape, strict=True)]
            tensor.copy_(file.get_slice(names[key])[tuple(box)] if box else file.get_tensor(names[key]))
    model.after_loading()


def read_weights(checkpoint: Path, average: bool = False) -> dict[str, Tensor]:
    """The whole state_dict of the plain model. With `average`, the trained weights are those of --ema."""
    saved = storage.contents(checkpoint)
    weights = {name: torch.empty_like(meta, device="cpu") for name, meta in under("model", saved).items()}
    averaged = under("ema", saved) if average else {}
    keys = {f"{'ema' if name in averaged else 'model'}.{name}": weight for name, weight in weights.items()}
    storage.read([chunk for item in keys.items() for chunk in chunks_of(*item)], checkpoint)
    # These are copies, because safetensors holds no tensor under two names, and load_state_dict() wants both.
    tied = manifest.read(checkpoint)["tied"]
    return weights | {name: weights[first].clone() for name, first in tied.items()}


def under(entry: str, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key[len(entry) + 1 :]: tensor for key, tensor in saved.items() if key.startswith(f"{entry}.")}
