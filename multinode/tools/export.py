"""multinode export: a run's weights in a form that needs nothing of this project."""

import os
import re
from pathlib import Path
from typing import Any

from multinode.checkpoint import load, storage
from multinode.errors import InputError
from multinode.tasks import Task, defines
from multinode.tasks.gpt import GPTTask
from multinode.tools.stored import open_stored, rebuild, stored_task


def main(run: Path, output: Path | None, merge: bool) -> None:
    folder, stored, checkpoint = open_stored(run)
    outputs = [output or folder.path / "export" / (f"{checkpoint.name}_merged" if merge else checkpoint.name)]
    if stored.get("multinode.ema", stored.get("ema")) and load.under("ema", storage.contents(checkpoint)):
        first = outputs[0].absolute()
        outputs.append(first.with_name(re.sub(r"(\.safetensors)?$", r"_ema\1", first.name, count=1)))
    if output:
        for path in outputs:
            if any(path.iterdir()) if path.is_dir() else path.exists():
                raise InputError(f"{path} exists already. Choose another --output.")
    adapters = "base" in stored["run"]
    if merge and not adapters:
        raise InputError(f"--merge applies to a run that has trained adapters, and {run} has not")
    try:  # the weights need none of the task's code, unless it has its own way to write them
        task = stored_task(folder, stored, lambda kind: adapters or has_own_format(kind, stored))
    except FileNotFoundError as problem:
        print(f"Warning: {problem}. The weights are written as they are.")
        task, adapters = Task(), False
    for path, average in zip(outputs, (False, True), strict=False):
        weights = load.read_weights(checkpoint, average)
        written = (
            export_adapters(task, rebuild(task, stored, weights), path, merge)
            if adapters
            else task.export(weights, path)
        )
        follow_umask(path)
        print(f"Exported {'the average weights of ' if average else ''}{checkpoint} to {written}")


def has_own_format(task: type[Task], stored: dict[str, Any]) -> bool:
    if task.export is GPTTask.export:
        return stored.get("architecture") == "llama"
    return defines(task, "export")


def follow_umask(path: Path) -> None:
    """safetensors makes its files for their owner alone, so colleagues could not read an export."""
    os.umask(umask := os.umask(0o077))
    for file in filter(Path.is_file, [path, *path.rglob("*.safetensors")]):
        file.chmod(0o666 & ~umask)


def export_adapters(task: Any, model: Any, output: Path, merge: bool) -> Path:
    if merge and not hasattr(model, "merge_and_unload"):
        raise InputError("--merge needs build_model() to return what peft's get_peft_model() made")
    model = model.merge_and_unload() if merge else model
    if not task.export.__module__.startswith("multinode."):
        return Path(task.export(model.state_dict(), output))
    is_folder = output.suffix != ".safetensors"
    if is_folder and hasattr(task, "export_model"):  # which adds the tokenizer
        return Path(task.export_model(model, output))
    if is_folder and hasattr(model, "save_pretrained"):
        model.save_pretrained(output)
        if merge:
            return output
    # Beside the adapters, a task of the user's own gets the whole state_dict, as for any other model.
    return Task.export(task, {name: tensor.clone() for name, tensor in model.state_dict().items()}, output)
