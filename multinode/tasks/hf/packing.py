"""Tokenized samples in one memory-mapped file, and how they are packed into rows.

A token that is not trained on is stored as ~id, which is negative.
"""

import bisect
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # the label that transformers leaves out of the loss


class Counts(NamedTuple):
    samples: int
    chats: int
    cut: int
    dropped: int


class Writer:
    """The file has all tokens, then each sample's length, then the counts."""

    def __init__(self, path: Path, seq_len: int) -> None:
        self.file, self.seq_len = path.open("wb"), seq_len
        self.lengths: list[int] = []
        self.chats = self.cut = self.dropped = 0

    def add(self, ids: Iterable[int]) -> None:
        self.lengths.append(self.file.write(np.array(ids, "<i4").tobytes()) // 4)

    def add_text(self, ids: list[int]) -> None:
        # Samples overlap by one token, since a sample's first is not predicted.
        for start in range(0, len(ids) - 1, self.seq_len - 1):
            self.add(ids[start : start + self.seq_len])

    def add_chat(self, ids: list[int], trained: list[bool]) -> None:
        self.chats += 1
        if not any(trained[1 : self.seq_len]):
            self.dropped += 1
            return
        self.cut += len(ids) > self.seq_len
        self.add([id if wanted else ~id for id, wanted in zip(ids[: self.seq_len], trained, strict=False)])

    def close(self) -> None:
        counts = Counts(len(self.lengths), self.chats, self.cut, self.dropped)
        with self.file:
            self.file.write(np.array([*self.lengths, *counts], "<i4").tobytes())


def read_counts(path: Path) -> Counts:
    return Counts(*np.memmap(path, "<i4", "r")[-4:].tolist())


class Samples:
    """An item is a list of samples that share a row. Without packing, it has one."""

    def __init__(self, path: Path, chosen: range, pack_into: int | None) -> None:
        self.numbers = np.asarray(np.memmap(path, "<i4", "r"))
        lengths = self.numbers[-4 - read_counts(path).samples : -4]
        self.starts = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        self.chosen = chosen
        self.rows = pack(lengths[chosen.start : chosen.stop], pack_into) if pack_into else None

    def __len__(self) -> int:
        return len(self.chosen if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> list[np.ndarray]:
        samples = [self.chosen[number] for number in ([index] if self.rows is None else self.rows[index])]
        return [self.numbers[self.starts[sample] : self.starts[sample + 1]] for sample in samples]


def pack(lengths: np.ndarray, size: int) -> list[list[int]]:
    """Best fit, longest first: each sample goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    waiting: dict[int, list[list[int]]] = {}  # the rows that have so much room
    rooms: list[int] = []  # its keys, in order
    for sample in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[sample])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            rows.append(row := [])
            room = size
        else:
            row = waiting[room := rooms[place]].pop()
            if not waiting[room]:
                del waiting[rooms.pop(place)]
        row.append(sample)
        if (room := room - length) not in waiting:
            bisect.insort(rooms, room)
        waiting.setdefault(room, []).append(row)
    return rows


def collate(rows: list[Any]) -> dict[str, Tensor]:
    """Padding comes after a row's tokens, which never look ahead. So it needs no attention mask."""
    width = max(sum(map(len, row)) for row in rows)
    stored, positions = np.full((len(rows), width), ~0), np.tile(np.arange(width), (len(rows), 1))
    for number, row in enumerate(rows):
        start = 0
        for sample in row:
            stored[number, start : start + len(sample)] = sample
            positions[number, start:] = np.arange(width - start)
            start += len(sample)
    labels = np.where((stored < 0) | (positions == 0), IGNORED, stored)
    batch = {"input_ids": np.where(stored < 0, ~stored, stored), "labels": labels}
    if any(len(row) > 1 for row in rows):  # where positions start again, transformers lets no token look back
        batch["position_ids"] = positions
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def trained_places(labels: Tensor) -> Tensor:
    """Which of the flattened positions predict a label."""
    return (labels.flatten() != IGNORED).nonzero().flatten() - 1
