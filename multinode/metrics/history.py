"""metrics.jsonl: one JSON object for each line that was logged."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from multinode.files import read_log, replacing, writing


class History:
    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def rows(self) -> Iterator[dict[str, Any]]:
        return read_log(self.path)

    def go_back_to(self, step: int, set_aside: bool = True) -> None:
        """Set aside the lines of the steps that will be trained again."""
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with writing(self.path), replacing(self.path) as partial, partial.open("w") as kept:
            for keep, rows in itertools.groupby(self.rows(), lambda row: step and row["step"] <= step):
                lines = (as_line(row) for row in rows)
                if keep:
                    kept.writelines(lines)
                elif set_aside:
                    with self.path.with_name("metrics.dropped.jsonl").open("a") as dropped:
                        dropped.writelines(lines)

    def write(self, row: Mapping[str, Any]) -> None:
        with writing(self.path), self.path.open("a") as file:
            file.write(as_line(row))

    def close(self) -> None:
        """Each line is written at once, so nothing is open."""


def as_line(row: Mapping[str, Any]) -> str:
    """JSON has no NaN and no infinity, so they are written as null."""
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
    return json.dumps(finite) + "\n"
