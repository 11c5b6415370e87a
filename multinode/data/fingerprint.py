"""Fingerprint data of any size in a few seconds, so that a resumed job can detect changes."""

import dataclasses
import itertools
import math
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from multinode.data.batches import seed_everything
from multinode.data.sampler import evenly_spread, sample_at

LEAST_SAMPLES, MOST_SAMPLES, SECONDS = 8, 512, 1.0  # limits for each dataset
MOST_FILES, MOST_BYTES, PIECES = 256, 2**26, 16  # a file that is larger than its share is read in pieces
MOST_PARTS = 16  # a longer list, such as a sample's tokens, counts as one part
TOLERANCE = 1e-4  # two kinds of CPU may round the same resized image differently

# For each part of a sample, such as its image and its label: a checksum of all that is exact, and a weighted
# sum and the norm of its floats. A part that is random has None.
Summary = list[list[float] | None]


def of_files(files: Sequence[Path]) -> int:
    """A checksum of their contents. Names and dates do not count, so that data can move."""
    chosen, checksum = evenly_spread(len(files), MOST_FILES), len(files)
    for file in (files[index] for index in chosen):
        size, piece = file.stat().st_size, MOST_BYTES // (len(chosen) * PIECES)
        checksum = zlib.crc32(str(size).encode(), checksum)
        last = max(0, size - piece)
        with file.open("rb") as opened:
            for start in sorted({number * last // (PIECES - 1) for number in range(PIECES)}):
                opened.seek(start)
                checksum = zlib.crc32(opened.read(piece), checksum)
    return checksum


def of_dataset(dataset: Any) -> list[Summary]:
    """Summarize as many samples as time allows. The order is fixed, so two lists can be compared."""
    summaries: list[Summary] = []
    deadline = time.monotonic() + SECONDS
    for position in range(min(MOST_SAMPLES, len(dataset))):
        if position >= LEAST_SAMPLES and time.monotonic() > deadline:
            break
        readings = []
        for _ in range(2):
            seed_everything(position)
            readings.append(summarize(dataset[sample_at(position, len(dataset), seed=0)]))
        summaries.append(what_agrees(*readings))
    return summaries


def of_stream(peek: Callable[[], list[Any]]) -> list[Summary]:
    summaries = list(map(what_agrees, map(summarize, peek()), map(summarize, peek())))
    # If any part differs, the stream may shuffle with a generator of its own, so a match is mere chance.
    return [] if any(None in summary for summary in summaries) else summaries


def what_agrees(one: Summary, again: Summary) -> Summary:
    """Keep the parts that two readings agree on. An augmentation may use a generator that we cannot seed."""
    if len(one) != len(again):
        return [None] * MOST_PARTS
    return [part if is_close(part, other) else None for part, other in zip(one, again, strict=True)]


def count_changed(old: list[Summary], new: list[Summary]) -> tuple[int, int]:
    """How many samples differ, and how many were compared. A part that is ever random is ignored."""
    random = {place for summary in old + new for place, part in enumerate(summary) if part is None}

    def differ(one: Summary, other: Summary) -> bool:
        pairs = enumerate(itertools.zip_longest(one, other))
        return any(place not in random and not is_close(*parts) for place, parts in pairs)

    return sum(map(differ, old, new)), min(len(old), len(new))


def is_close(one: list[float] | None, other: list[float] | None) -> bool:
    if not one or not other:
        return False
    return one[0] == other[0] and math.dist(one[1:], other[1:]) <= TOLERANCE * one[2]


def summarize(sample: Any) -> Summary:
    parts = list(children(sample) or [sample])
    return [summarize_part(part) for part in (parts if len(parts) <= MOST_PARTS else [parts])]


def summarize_part(part: Any) -> list[float]:
    checksum, total, squares = 0, 0.0, 0.0
    for number, leaf in enumerate(leaves(part, depth=8)):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
            values = np.nan_to_num(
                leaf.ravel()[:: 1 + leaf.size // 2**16].astype(np.float64), posinf=0, neginf=0
            )
            total += float(values @ np.cos(number + np.arange(len(values))))
            squares += float(values @ values)
            leaf = repr(leaf.shape).encode()
        checksum = zlib.crc32(leaf if isinstance(leaf, bytes) else leaf.tobytes(), checksum)
    return [checksum, total, math.sqrt(squares)]


def children(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return value if isinstance(value, list | tuple) else None


def leaves(value: Any, depth: int) -> Iterator[np.ndarray | bytes]:
    """Yield the arrays and bytes in a value. Other objects are ignored, as their repr may vary by process."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, str):  # only a path's file name counts, since a job may copy its data to a node
        yield (os.path.basename(value) if re.fullmatch(r"(file:)?/\S+", value) else value).encode(
            errors="replace"
        )
    elif isinstance(value, int | float) or hasattr(value, "__array_interface__"):  # pictures too
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            yield array if array.dtype.kind == "f" or array.itemsize == 1 else array.astype(np.int64)
    elif depth:
        for child in children(value) or []:
            yield from leaves(child, depth - 1)
