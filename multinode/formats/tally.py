"""Count what became of each row and column of the data, so that the plan can print it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

Counted = dict[str, tuple[int, str]]  # for each sentence, how often it applies and where it first did


@dataclass
class Tally:
    rows: int = 0
    skipped: Counted = field(default_factory=dict)  # the skipped rows, by the reason
    notes: Counted = field(default_factory=dict)  # choices in reading that the user should know of
    unused: dict[str, int] = field(default_factory=dict)  # in how many rows a column is not trained on
    counts: dict[str, int] = field(default_factory=dict)  # a task's own numbers
    examples: Counted = field(default_factory=dict)  # each kind of row's first sample, and its place

    def skip(self, reason: str, place: str) -> None:
        count(self.skipped, reason, place)

    def note(self, sentence: str, place: str) -> None:
        count(self.notes, sentence, place)

    def describe(self, name: str) -> list[str]:
        skipped = sum(times for times, _ in self.skipped.values())
        details = [f"Skipped since {reason}: {often(*found)}." for reason, found in self.skipped.items()]
        details += [f"{sentence}: {often(*found)}." for sentence, found in self.notes.items()]
        if self.unused:
            listed = (f'"{column}" in {rows:,} rows' for column, rows in self.unused.items())
            details.append(
                f"Columns that are not trained on, being neither text nor chat: {', '.join(listed)}."
            )
        if self.rows:
            name += f": {self.rows - skipped:,} of {self.rows:,} rows are used, and {skipped:,} skipped."
        elif details:
            name += ":"
        else:
            return []
        return [name, *(f"  {line}" for line in details)]

    def append_to(self, file: BinaryIO) -> None:
        """Write the tally at the end of the cached file, so that neither can exist without the other."""
        size = file.write(json.dumps(asdict(self)).encode())
        file.write(size.to_bytes(8, "little"))


def read_tally(path: Path) -> tuple[Tally, int]:
    """The tally at the end of a file, and the number of bytes before it."""
    with path.open("rb") as file:
        end = file.seek(-8, 2)
        start = file.seek(end - int.from_bytes(file.read(), "little"))
        return Tally(**json.loads(file.read(end - start))), start


def count(counted: Counted, sentence: str, place: str) -> None:
    times, first = counted.get(sentence, (0, place))
    counted[sentence] = times + 1, first


def often(times: int, first: str) -> str:
    return f"{times:,}, at {first}" if times == 1 else f"{times:,}, first at {first}"
