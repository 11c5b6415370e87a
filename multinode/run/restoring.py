"""Find the newest checkpoint that is whole, and load it or another model's weights."""

import time
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from multinode.cluster.job import Job
from multinode.errors import InputError, JobError
from multinode.run import manifest, storage
from multinode.run.folder import RunFolder
from multinode.run.state import State, whole
from multinode.tasks.model import Model


def newest(folder: RunFolder, job: Job | None = None) -> tuple[int, dict[Path, str]]:
    """The step of the newest whole checkpoint (0 with none at all), and what is wrong with newer ones."""
    damaged: dict[Path, str] = {}
    for step, path in reversed((job.once(folder.checkpoints) if job else folder.checkpoints()).items()):
        found = (
            job.gather(manifest.damage(path, job.rank, job.world_size)) if job else [manifest.damage(path)]
        )
        if not any(found):
            return step, damaged
        damaged[path] = next(filter(None, found))
    if damaged:  # they stay where they are, so that the next launch does not start again from nothing
        problems = "; ".join(f"{path.name} is damaged ({problem})" for path, problem in damaged.items())
        raise JobError(f"no checkpoint in {folder.saves} is usable: {problems}. Restore one from a backup.")
    return 0, damaged


def set_aside(checkpoint: Path) -> Path:
    return checkpoint.rename(checkpoint.with_name(f"damaged_{checkpoint.name}_{time.time_ns()}"))


def resume(state: State, checkpoint: Path) -> None:
    saved = storage.contents(checkpoint)
    numbers = {key: torch.zeros_like(saved[key], device="cpu") for key in saved if key.startswith("number.")}
    parts = state.weights() + state.buffers() + state.make_optimizer_state(saved)
    parts += [whole(key, number) for key, number in numbers.items()]
    storage.read([part for part in parts if part.key in saved], checkpoint)
    state.set_numbers(numbers)
    state.loaded()


def locate_weights(source: Path, job: Job | None = None) -> Path:
    """The safetensors file or the checkpoint that a file, a run folder or a checkpoint stands for."""
    if source.is_dir() and (source / "model.safetensors").exists():
        return source / "model.safetensors"
    if (source / manifest.NAME).exists():
        if problem := manifest.damage(source):
            raise InputError(f"{source} is damaged: {problem}")
        return source
    if source.is_dir():
        step, damaged = newest(RunFolder(source), job)
        if not step:
            raise InputError(f"{source} is not a run folder with a checkpoint")
        for path, problem in damaged.items() if not job or job.rank == 0 else []:
            print(f"Warning: {path} is damaged ({problem}), so step {step} is taken.", flush=True)
        return RunFolder(source).checkpoint(step)
    if not source.exists():
        raise InputError(f"{source} does not exist")
    return source


def saved_shapes(source: Path) -> dict[str, tuple[int, ...]]:
    if source.is_dir():
        return {name: tuple(tensor.shape) for name, tensor in model_part(storage.contents(source)).items()}
    try:
        with safe_open(source, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{source} is not a safetensors file: {error}") from None


def check_fit(model: Model, source: Path) -> None:
    """Refuse weights that belong to another model."""
    saved = {model.tied.get(name, name): shape for name, shape in saved_shapes(source).items()}
    ours = model.shapes | {name: tuple(model.net.get_buffer(name).shape) for name in model.saved_buffers}
    for name in ours | saved:
        if ours.get(name) != saved.get(name) and 0 not in ours.get(name, ()):
            raise InputError(
                f"{source} does not fit the model: {name} is {saved.get(name, 'missing')} there, "
                f"and {ours.get(name, 'missing')} here"
            )


def load_weights(state: State, source: Path) -> None:
    parts = state.weights() + state.buffers()
    if source.is_dir():
        storage.read(parts, source)
    else:
        with safe_open(source, "pt") as file:
            names = {f"model.{state.model.tied.get(name, name)}": name for name in file.offset_keys()}
            for key, _, start, values in parts:  # one tensor at a time
                values.copy_(file.get_tensor(names[key]).view(-1)[start : start + len(values)])
    state.loaded()


def read_weights(checkpoint: Path) -> dict[str, Tensor]:
    """The whole state_dict of the plain model."""
    saved = model_part(storage.contents(checkpoint))
    weights = {name: torch.empty_like(tensor, device="cpu") for name, tensor in saved.items()}
    storage.read([whole(f"model.{name}", tensor) for name, tensor in weights.items()], checkpoint)
    # Copies, because safetensors holds no tensor under two names, and load_state_dict() wants both.
    return weights | {
        name: weights[first].clone() for name, first in manifest.read(checkpoint)["tied"].items()
    }


def model_part(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix("model."): tensor for key, tensor in saved.items() if key.startswith("model.")}
