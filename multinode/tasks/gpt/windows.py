"""The gpt task's data. Files are memory-mapped, so a rank reads only the windows that it trains on."""

import bisect
import codecs
import functools
import itertools
from pathlib import Path

import numpy as np
import torch

from multinode.errors import InputError
from multinode.formats import cache, rows
from multinode.formats.token_files import Shard

MOST_HELD_OUT = 10**7  # tokens of token files


class Windows:
    """Consecutive windows over shards laid end to end. Each has seq_len inputs and one more target."""

    def __init__(self, shards: list[Shard], first: int, end: int, seq_len: int, vocab: int) -> None:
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
        ids = mapped(*shard[:4])[offset : offset + count].astype(np.int64)
        if (unsigned := ids.view(np.uint64)).max() >= self.vocab:  # on a GPU, this is a "device-side assert"
            raise InputError(
                f"{shard.file}: token {ids[unsigned.argmax()]} at position {offset + unsigned.argmax()} is "
                f"outside the vocabulary, --vocab_size={self.vocab}. Check that and --token_dtype."
            )
        return ids if len(ids) == count else np.append(ids, self.read(position + len(ids), count - len(ids)))


@functools.lru_cache(maxsize=256)  # each map holds a file open
def mapped(file: Path, dtype: str, offset: int, tokens: int) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r", offset, (tokens,)))


def windows(shards: list[Shard], name: str, hold_out: bool, seq_len: int, vocab: int) -> list[Windows]:
    """One set of all the tokens, or with `hold_out` a second of the last tenth."""
    mapped.cache_clear()
    total = sum(shard.tokens for shard in shards)
    split = int(total * 0.9) if hold_out else total
    if shards and shards[0].dtype != "u1":
        split = max(split, total - MOST_HELD_OUT)
    sets = [Windows(shards, 0, split, seq_len, vocab), Windows(shards, split, total, seq_len, vocab)]
    for part, made in zip(["one part", "the validation part"][: 1 + hold_out], sets, strict=False):
        tokens = made.end - made.first
        if not made:
            raise InputError(
                f"--data: {name} is {'too short' if total else 'empty'}: {part} has {tokens} tokens, and "
                f"--seq_len={seq_len} needs {seq_len + 1}"
            )
        # A wrong vocabulary shows at once. The rest of a large corpus is checked as it is read.
        for position in range(made.first, made.end, max(2**16, tokens // 16)):
            made.read(position, min(2**16, made.end - position))
    return sets


def text_bytes(files: list[Path], column: str) -> list[Shard]:
    """The text of each file as UTF-8."""
    tables = rows.tabular(files, column)
    plain = [document_bytes(file, column) if file in tables else plain_text(file) for file in files]
    return [Shard(file, "u1", 0, file.stat().st_size) for file in plain]


def document_bytes(file: Path, column: str) -> Path:
    def write(copy: Path) -> None:
        with copy.open("w", encoding="utf-8") as out:
            out.writelines(f"{text}\n\n" for row in rows.read(file) if (text := row.text(column)))

    return cache.cached([file], f"the column {column}", write)


def plain_text(file: Path) -> Path:
    """The file itself, or a cached copy that is unpacked and has no byte-order mark or Windows line ends."""
    with file.open("rb") as opened:
        head = opened.read(2**16)
    if not rows.compressed(file):
        if b"\0" in head:
            raise InputError(
                f"{file}:1: not UTF-8 text. Save it as UTF-8, or if it holds tokens, name it *.bin."
            )
        if not head.startswith(codecs.BOM_UTF8) and b"\r" not in head:
            return file

    def write(copy: Path) -> None:
        with copy.open("w", encoding="utf-8") as out:
            out.writelines(rows.lines(file))

    return cache.cached([file], "plain text", write)
