"""The files of a run. docs/checkpoints.md describes their format. Nothing here needs torch."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.files import read_text, replacing, writing
from multinode.flags import Flags

FORMAT = 1  # of flags.json and of each checkpoint
RESERVED = {"run", "versions", "layout"}  # the keys of flags.json that are not flags


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.flags, self.metrics = path / "flags.json", path / "metrics.jsonl"
        self.saves = path / "checkpoints"

    def exists(self) -> bool:
        try:
            return self.flags.exists() or self.metrics.exists() or self.saves.exists()
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def taken(self) -> InputError:
        return InputError(
            f"the run {self.path} exists already. Pass --resume to continue it, or choose another --run_name."
        )

    def read(self) -> dict[str, Any]:
        try:
            stored: dict[str, Any] = json.loads(read_text(self.flags))
            refuse_newer(stored["run"]["format"], self.flags)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.flags} is damaged: {error!r}") from None
        return stored

    def write(self, stored: dict[str, Any]) -> None:
        with writing(self.flags), replacing(self.flags) as partial:
            partial.write_text(json.dumps(stored, indent=2) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.saves / f"step_{step}"

    def checkpoints(self) -> dict[int, Path]:
        """By step, oldest first."""
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.saves.glob("step_*"))
        return dict(sorted((int(name[1]), self.saves / name[0]) for name in names if name))

    def rows(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without one that a crash or a running job has left half written."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
        return rows

    def go_back_to(self, step: int) -> None:
        """Drop what a job that died left behind: half a checkpoint, and steps that will be trained again."""
        for unfinished in self.saves.glob(".*.partial"):
            shutil.rmtree(unfinished)
        with writing(self.metrics), replacing(self.metrics) as partial:
            kept = [row for row in self.rows() if row["step"] <= step] if step else []
            partial.write_text("".join(json.dumps(row) + "\n" for row in kept))

    def append(self, row: dict[str, Any]) -> None:
        with writing(self.metrics), self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")


def find_run(run: Path) -> RunFolder:
    """By its path, or by its name under runs/."""
    for folder in (RunFolder(run), RunFolder(Flags.out_dir / run)):
        if folder.exists():
            return folder
    raise InputError(f"{run} is not a run folder")


def refuse_newer(version: int, file: Path) -> None:
    if version > FORMAT:
        raise InputError(
            f"{file} has format version {version}, and this multinode knows only up to {FORMAT}. Upgrade it."
        )
