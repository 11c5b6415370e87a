"""Keep ModelCheckpoint's files as an unbroken run would leave them.

A crashed job may have written and deleted such files after our last checkpoint. A resumed job that knew only
that checkpoint would write last-v1.ckpt beside last.ckpt, and keep two best files. So each ModelCheckpoint's
newest state is kept in the run folder, and the callback skips steps that it has already saved.
"""

from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from multinode.checkpoint import extras
from multinode.cluster.job import Job
from multinode.files import replacing, writing

NAME = "model_checkpoints.pt"
SAVES = ("_save_topk_checkpoint", "_save_last_checkpoint")  # private; all ModelCheckpoint hooks call them


class ModelCheckpoints:
    def __init__(self, job: Job, run: Path) -> None:
        self.job, self.file = job, run / NAME
        self.records: dict[str, Any] = {}  # by each callback's state_key
        self.seen: dict[tuple[str, str], int] = {}  # the last step of each kind of save, in earlier jobs

    def watch(self, trainer: L.Trainer) -> None:
        for callback in model_checkpoints(trainer):
            for method in SAVES:
                self.record_calls(callback, method)

    def record_calls(self, callback: ModelCheckpoint, method: str) -> None:
        def save(trainer: L.Trainer, *arguments: Any) -> None:
            key = callback.state_key
            if trainer.global_step <= self.seen.get((key, method), -1):
                return
            getattr(type(callback), method)(callback, trainer, *arguments)
            state = ModelCheckpoint.state_dict(callback) | {"dirpath": str(callback.dirpath)}
            record = self.records.setdefault(key, {})
            record |= {method: trainer.global_step, "state": state, "newest": callback._last_checkpoint_saved}
            if self.job.rank == 0:
                with writing(self.file), replacing(self.file) as partial:
                    partial.write_bytes(extras.serialize(self.records))

        setattr(callback, method, save)

    def start_anew(self) -> None:
        if self.job.rank == 0 and not self.records:
            self.file.unlink(missing_ok=True)

    def resume(self, trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
        """Put the newest states into the checkpoint that is being loaded."""
        self.records = self.job.once(lambda: extras.read(self.file) if self.file.exists() else {})
        for callback in model_checkpoints(trainer):
            key, record = callback.state_key, self.records.get(callback.state_key, {})
            if not (state := checkpoint.get("callbacks", {}).get(key)):
                continue
            state |= record.get("state", {})
            callback._last_checkpoint_saved = record.get("newest", "")
            self.seen |= {(key, method): record.get(method, -1) for method in SAVES}
            # The logger gives each job a new version_<n>, where ModelCheckpoint would forget its best model.
            if is_earlier_version(trainer, Path(state["dirpath"]), Path(callback.dirpath or "")):
                callback.dirpath = state["dirpath"]
            state["dirpath"] = callback.dirpath


def model_checkpoints(trainer: L.Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def is_earlier_version(trainer: L.Trainer, earlier: Path, folder: Path) -> bool:
    """Whether the two folders differ only in the logger's version."""
    version = trainer.logger and trainer.logger.version
    same_logs = earlier.absolute().parent.parent == folder.absolute().parent.parent
    return same_logs and folder.parent.name in (version, f"version_{version}")
