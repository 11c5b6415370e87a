"""The names of a run's checkpoints, and the renames that make one appear or vanish in a single step."""

import shutil
import time
from pathlib import Path

from multinode.checkpoint import manifest
from multinode.errors import InputError
from multinode.files import flush, saved_steps, writing


class CheckpointFolder:
    def __init__(self, run: Path) -> None:
        self.run, self.path = run, run / "checkpoints"
        self.marker = run / ".saved"  # an empty file, made once the run has had a checkpoint
        self.scores: dict[int, float] = {}  # by step; the checkpoint with the lowest is never pruned

    def note_score(self, step: int, score: float) -> None:
        self.scores[step] = score

    def at(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def partial(self, step: int) -> Path:
        return self.path / f".step_{step}.partial"

    def steps(self) -> list[int]:
        return saved_steps(self.run)

    def publish(self, step: int, keep: int) -> None:
        partial = self.partial(step)
        # Flush the metrics too, so that after a power cut they reach as far as the checkpoint.
        for path in (partial / manifest.NAME, partial, *self.run.glob("metrics.jsonl")):
            flush(path)
        partial.rename(self.at(step))
        flush(self.path)
        self.marker.touch()
        flush(self.run)
        best = self.link_best()
        if keep:
            for old in self.steps()[:-keep]:
                if old != best:  # rename first, so that a half-deleted folder is not taken for a checkpoint
                    shutil.rmtree(self.at(old).rename(self.partial(old)))

    def link_best(self) -> int | None:
        """Point checkpoints/best at the complete checkpoint with the best score, and return its step."""
        best = min(
            (step for step in self.steps() if step in self.scores), key=self.scores.__getitem__, default=None
        )
        with writing(link := self.path / "best"):
            link.unlink(missing_ok=True)
            if best is not None:
                link.symlink_to(self.at(best).name)
        return best

    def remove_partial(self) -> None:
        for unfinished in self.path.glob(".*.partial"):
            shutil.rmtree(unfinished)

    def set_aside(self, step: int) -> Path:
        return self.at(step).rename(self.path / f"damaged_step_{step}_{time.time_ns()}")

    def gone(self) -> InputError:
        return InputError(
            f"the run {self.run} has had checkpoints, and {self.path} has none now. They were moved or "
            "purged. Put them back, or start again under another name."
        )
