"""The gpt task's data. A rank reads only the windows that it trains on."""

import bisect
import codecs
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from multinode.errors import InputError
from multinode.formats import rows, text_files
from multinode.formats.tally import Tally, read_tally
from multinode.formats.token_files import Shard

MOST_HELD_OUT = 10**7  # the most tokens that are held out from token files for validation


class TokenFile:
    """A user's file of tokens, which is too large to copy, and may change under the job."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.version = shard, version(shard.file.stat())
        self.name, self.tokens, self.size = str(shard.file), shard.tokens, np.dtype(shard.dtype).itemsize

    def read(self, first: int, count: int) -> np.ndarray:
        # We avoid a memory map, which kills the process with SIGBUS if the file has become shorter.
        descriptor = opened(self.shard.file, self.version).fileno()
        data = os.pread(descriptor, count * self.size, self.shard.offset + first * self.size)
        if version(os.fstat(descriptor)) != self.version:
            raise InputError(
                f"{self.name} has changed while the job was reading it. Put it back, and resume."
            )
        return np.frombuffer(data, self.shard.dtype)


class Text:
    """Our own copy of a text, whose bytes are its tokens."""

    def __init__(self, name: str, copy: Path) -> None:
        self.name, self.tokens = name, read_tally(copy)[1]
        self.bytes = np.asarray(np.memmap(copy, "u1", "r"))

    def read(self, first: int, count: int) -> np.ndarray:
        return self.bytes[first : first + count]


Shards = list[TokenFile] | list[Text]


class Windows:
    """Consecutive windows over shards laid end to end. Each has seq_len inputs and one more target."""

    def __init__(self, shards: Shards, first: int, end: int, seq_len: int, vocab: int) -> None:
        self.shards, self.first, self.end, self.seq_len, self.vocab = shards, first, end, seq_len, vocab
        self.starts = [0, *itertools.accumulate(shard.tokens for shard in shards)]

    def __len__(self) -> int:
        return max(0, (self.end - self.first - 1) // self.seq_len)

    def __getitem__(self, index: int) -> torch.Tensor:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return torch.from_numpy(self.read(self.first + index * self.seq_len, self.seq_len + 1))

    def read(self, position: int, count: int) -> np.ndarray:
        number = bisect.bisect_right(self.starts, position) - 1
        shard, offset = self.shards[number], position - self.starts[number]
        ids = shard.read(offset, min(count, shard.tokens - offset)).astype(np.int64)
        # On a GPU, such a token would end the job with only a "device-side assert".
        if (unsigned := ids.view(np.uint64)).max() >= self.vocab:
            raise InputError(
                f"{shard.name}: token {ids[unsigned.argmax()]} at position {offset + unsigned.argmax()} is "
                f"outside the vocabulary, --vocab_size={self.vocab}. Check that and --token_dtype."
            )
        return ids if len(ids) == count else np.append(ids, self.read(position + len(ids), count - len(ids)))


@functools.lru_cache(maxsize=256)  # a process may hold only so many files open
def opened(file: Path, version: tuple[int, int]) -> BinaryIO:
    """Open a file once. `version` is part of the cache's key, so a changed file is opened again."""
    return file.open("rb", buffering=0)


def version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def windows(shards: Shards, name: str, hold_out: bool, seq_len: int, vocab: int) -> list[Windows]:
    """The training and the validation windows. Only with `hold_out` does the second set get any tokens."""
    total = sum(shard.tokens for shard in shards)
    split = int(total * 0.9) if hold_out else total
    if shards and isinstance(shards[0], TokenFile) and shards[0].size > 1:
        split = max(split, total - MOST_HELD_OUT)
    sets = [Windows(shards, 0, split, seq_len, vocab), Windows(shards, split, total, seq_len, vocab)]
    for part, made in zip(["one part", "the validation part"][: 1 + hold_out], sets, strict=False):
        tokens = made.end - made.first
        if not made:
            raise InputError(
                f"--data: {name} is {'too short' if total else 'empty'}: {part} has {tokens} tokens, and "
                f"--seq_len={seq_len} needs {seq_len + 1}"
            )
        # Check samples now, so that a wrong vocabulary shows at once. The rest is checked as it is read.
        for position in range(made.first, made.end, max(2**16, tokens // 16)):
            made.read(position, min(2**16, made.end - position))
    return sets


def write_bytes(files: list[Path], reading: rows.Reading, out: BinaryIO) -> Tally:
    """The text of the files as UTF-8, with an empty line after each row of a table."""
    tables = rows.tabular(files, reading, tally := Tally())
    for file in files:
        if file in tables:
            texts = rows.texts(file, rows.read(file, reading, tally), reading, tally)
            while some := list(itertools.islice(texts, 64)):  # faster than one at a time
                out.write("\n\n".join([*some, ""]).encode())
        else:
            out.writelines(block.encode() for block in plain_text(file))
    return tally


def plain_text(file: Path) -> Iterator[str]:
    """A file from Windows gets Unix line ends. In any other, a carriage return is text."""
    if text_files.compressed(file):
        return text_files.blocks(file)
    with text_files.unpacked(file) as raw:
        head = raw.read(2**16)
    if b"\0" in head:
        raise InputError(f"{text_files.not_utf8(file)} If it holds tokens, name it *.bin.")
    return text_files.blocks(file, None if head.startswith(codecs.BOM_UTF8) or b"\r" in head else "")
