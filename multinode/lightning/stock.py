"""A checkpoint under one of Lightning's own strategies. A later fit() must be able to load it."""

import io
import pickle
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy

from multinode.checkpoint import Checkpoints, extras, load
from multinode.errors import InputError

NAME = "lightning.ckpt"  # inside step_<n>


class StockCheckpoints:
    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.job = checkpoints, checkpoints.job
        self.weights_only: bool | None = None  # as Lightning would load a checkpoint in this fit()
        self.saving = False

    def watch(self, trainer: L.Trainer) -> None:
        """Learn fit()'s weights_only from resume_start(), the only method that gets it, even in a new run."""
        connector: Any = trainer._checkpoint_connector

        def resume_start(checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
            del connector.resume_start  # later calls come from a Tuner or from us
            self.weights_only = weights_only
            connector.resume_start(checkpoint_path, weights_only)
            if Path(checkpoint_path or "").name == NAME:  # training may have given a buffer another shape
                saved = connector._loaded_checkpoint.get("state_dict", {})
                load.resize(dict(trainer.lightning_module.named_buffers()), saved, self.job)

        connector.resume_start = resume_start

    def save(self, trainer: L.Trainer, step: int, own: dict[str, Any]) -> None:
        self.saving = True
        try:
            with self.checkpoints.writing(step) as folder:
                trainer.save_checkpoint(folder / NAME, weights_only=False)
                if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
                    trainer.strategy.checkpoint_io.teardown()  # this waits until the file is written
                if own:
                    (folder / f"rank_{self.job.rank}.pt").write_bytes(extras.serialize(own))
        finally:
            self.saving = False
        path = self.checkpoints.folder.at(step) / NAME
        # A sharded checkpoint is a folder. From a single file, FSDPStrategy loads anything.
        file = path / "meta.pt" if path.is_dir() or isinstance(trainer.strategy, FSDPStrategy) else path
        if culprit := self.job.once(lambda: extras.unloadable(file, self.weights_only)):
            raise InputError(
                f"{path} holds {culprit}, which Lightning would refuse to load when the job resumes. Pass "
                "weights_only=False to fit(), or allow it with torch.serialization.add_safe_globals(). The "
                "job then goes on from this checkpoint."
            )

    def leave_out_hyperparameters(self, checkpoint: dict[str, Any]) -> None:
        """Drop hyperparameters that would not load, such as a Hydra config. A resume does not use them."""
        if not self.saving or self.weights_only is False:
            return
        torch.save([checkpoint[key] for key in hyperparameter_keys(checkpoint)], buffer := io.BytesIO())
        try:
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=self.weights_only)
        except pickle.UnpicklingError:
            for key in hyperparameter_keys(checkpoint):
                del checkpoint[key]


def hyperparameter_keys(checkpoint: dict[str, Any]) -> list[str]:
    return [key for key in checkpoint if "hparams" in key or "hyper_parameters" in key]
