"""Tokenized samples in one memory-mapped file, and how they are packed into rows.

A token that is not trained on is stored as ~id, which is negative.
"""

import bisect
from array import array
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from multinode.formats import cache
from multinode.formats.tally import read_tally

IGNORED = -100  # the label that transformers leaves out of the loss
# A batch's width is rounded up to a multiple of this, since cuDNN makes a new plan for attention, which is
# slow, for each width that it meets.
WIDTH_STEP = 128


class Writer:
    """Writes all tokens, followed by the offset of each sample's start and of the last one's end."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.starts = file, array("q", [0])
        self.waiting: list[np.ndarray] = []
        self.trained = self.largest = 0

    def __len__(self) -> int:
        return len(self.starts) - 1

    def add(self, sample: np.ndarray) -> None:
        self.starts.append(self.starts[-1] + len(sample))
        self.waiting.append(sample)
        if len(self.waiting) == 256:  # numpy is slow on one short sample at a time
            self.flush()

    def flush(self) -> None:
        stored = np.concatenate([np.empty(0, "<i4"), *self.waiting])
        self.trained += int((stored >= 0).sum() - sum(sample[0] >= 0 for sample in self.waiting))
        self.largest = max(self.largest, int(stored.max(initial=0)), ~int(stored.min(initial=-1)))
        self.file.write(stored.tobytes())
        self.waiting = []

    def close(self) -> dict[str, int]:
        self.flush()
        self.file.write(self.starts)
        return {
            "samples": len(self),
            "tokens": self.starts[-1],
            "trained": self.trained,
            "largest": self.largest,
        }


class Samples:
    """An item is a list of samples that share a row. Without packing, it has one."""

    def __init__(self, path: Path, chosen: range, pack_into: int | None) -> None:
        counts = read_tally(path)[0].counts
        self.tokens = np.asarray(np.memmap(path, "<i4", "r", 0, (counts["tokens"],)))
        starts = np.asarray(np.memmap(path, "<i8", "r", self.tokens.nbytes, (counts["samples"] + 1,)))
        self.starts = starts[chosen.start : chosen.stop + 1]
        self.rows = Rows(path, chosen, self.starts, pack_into) if pack_into else None

    def __len__(self) -> int:
        return len(self.starts) - 1 if self.rows is None else len(self.rows.starts) - 1

    def __getitem__(self, index: int) -> list[np.ndarray]:
        index = range(len(self))[index]
        samples = [index] if self.rows is None else self.rows.samples_of(index)
        return [self.tokens[self.starts[sample] : self.starts[sample + 1]] for sample in samples]


class Rows:
    """Which samples share each row. This is computed once, into a file that all ranks memory-map."""

    def __init__(self, path: Path, chosen: range, sample_starts: np.ndarray, size: int) -> None:
        def write(file: Path) -> None:
            with file.open("wb") as out:
                out.writelines(part.astype("<i4").data for part in pack(np.diff(sample_starts), size))

        numbers = np.asarray(np.memmap(cache.cached([], f"rows of {path.name} {chosen}", write), "<i4", "r"))
        self.samples, self.starts = numbers[: len(chosen)], numbers[len(chosen) :]

    def samples_of(self, row: int) -> list[int]:
        samples: list[int] = self.samples[self.starts[row] : self.starts[row + 1]].tolist()
        return samples


def pack(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Best fit, longest first: each sample goes to the fullest row that has room for it.

    Returns the samples in the order of their rows, and where among them each row starts and the last ends.
    """
    order, rows, count = np.argsort(-lengths, kind="stable"), array("i"), 0
    waiting: dict[int, array[int]] = {}  # the rows, by how much room they have left
    rooms: list[int] = []  # the keys of `waiting`, sorted
    for length in map(int, lengths[order]):
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, size, count + 1
        else:
            row = waiting[room := rooms[place]].pop()
            if not waiting[room]:
                del waiting[rooms.pop(place)]
        rows.append(row)
        if (room := room - length) not in waiting:
            bisect.insort(rooms, room)
            waiting[room] = array("i")
        waiting[room].append(row)
    row_of = np.asarray(rows)
    return order[np.argsort(row_of, kind="stable")], np.append(0, np.bincount(row_of).cumsum())


def collate(rows: list[Any], widest: int) -> dict[str, Tensor]:
    """Padding comes after a row's tokens, which never look ahead. So it needs no attention mask.

    The batch is padded to a round width, but no further than `widest`.
    """
    needed = max(sum(map(len, row)) for row in rows)
    width = max(needed, min(-(-needed // WIDTH_STEP) * WIDTH_STEP, widest))
    stored, positions = np.full((len(rows), width), ~0), np.tile(np.arange(width), (len(rows), 1))
    for number, row in enumerate(rows):
        start = 0
        for sample in row:
            stored[number, start : start + len(sample)] = sample
            positions[number, start:] = np.arange(width - start)
            start += len(sample)
    labels = np.where((stored < 0) | (positions == 0), IGNORED, stored)
    batch = {"input_ids": np.where(stored < 0, ~stored, stored), "labels": labels}
    if any(len(row) > 1 for row in rows):  # transformers keeps samples apart where positions restart at 0
        batch["position_ids"] = positions
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def trained_places(labels: Tensor) -> Tensor:
    """Which of the flattened positions predict a label."""
    return (labels.flatten() != IGNORED).nonzero().flatten() - 1
