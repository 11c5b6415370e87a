"""The gpt task's data. Files are memory-mapped, so a rank reads only the windows that it trains on."""

import bisect
import codecs
import functools
import itertools
from pathlib import Path

import numpy as np
import torch

from multinode.errors import InputError
from multinode.files import read_lines
from multinode.tasks import corpus
from multinode.tasks.gpt import token_files


class Windows:
    """Consecutive windows over files laid end to end. Each has seq_len inputs and one more target."""

    def __init__(self, files: list[Path], dtype: str, part: tuple[float, float], seq_len: int, vocab: int):
        self.files, self.dtype, self.seq_len, self.vocab = files, dtype, seq_len, vocab
        sizes = [file.stat().st_size // np.dtype(dtype).itemsize for file in files]
        self.starts = [0, *itertools.accumulate(sizes)]
        self.first, self.end = (int(self.starts[-1] * share) for share in part)

    def __len__(self) -> int:
        return max(0, (self.end - self.first - 1) // self.seq_len)

    def __getitem__(self, index: int) -> torch.Tensor:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return torch.from_numpy(self.read(self.first + index * self.seq_len, self.seq_len + 1))

    def read(self, position: int, count: int) -> np.ndarray:
        number = bisect.bisect_right(self.starts, position) - 1
        file, offset = self.files[number], position - self.starts[number]
        ids = mapped(file, self.dtype)[offset : offset + count].astype(np.int64)
        if ids.max() >= self.vocab:  # on a GPU this would be a "device-side assert"
            raise InputError(
                f"{file}: token {ids.max()} at position {offset + ids.argmax()} is outside the vocabulary, "
                f"--vocab_size={self.vocab}"
            )
        return ids if len(ids) == count else np.append(ids, self.read(position + len(ids), count - len(ids)))


@functools.lru_cache(maxsize=256)  # each map holds a file open
def mapped(file: Path, dtype: str) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, mode="r"))


def load(data: Path | None, seq_len: int, vocab: int) -> tuple[Windows, Windows]:
    mapped.cache_clear()
    if data and (pair := token_files(data)):
        for name in ("train", "val"):
            if name not in pair:
                raise InputError(f"--data: {data} has no {name}.bin")
            if pair[name].stat().st_size % 2:
                raise InputError(f"{pair[name]} has an odd number of bytes, so it is not uint16 tokens")
        train, val = (Windows([pair[name]], "<u2", (0, 1), seq_len, vocab) for name in ("train", "val"))
    else:
        files = [plain_text(file) for file in corpus.find_text(data)]
        train, val = (Windows(files, "u1", part, seq_len, vocab) for part in ((0, 0.9), (0.9, 1)))
    for name, windows in (("training", train), ("validation", val)):
        tokens = windows.end - windows.first
        if not windows:
            raise InputError(
                f"--data: {data} is {'too short' if tokens else 'empty'}: its {name} part has {tokens} "
                f"tokens, and --seq_len={seq_len} needs {seq_len + 1}"
            )
        # A wrong vocabulary shows at once. The rest of a large corpus is checked as it is read.
        for position in range(windows.first, windows.end, max(2**16, tokens // 16)):
            windows.read(position, min(2**16, windows.end - position))
    return train, val


def plain_text(file: Path) -> Path:
    """The file itself, or a cached copy without its byte-order mark and Windows line ends."""
    with file.open("rb") as opened:
        head = opened.read(2**16)
    if b"\0" in head:
        raise InputError(
            f"{file}:1: not UTF-8 text. Save it as UTF-8, or if it holds tokens, pass the folder with "
            "train.bin and val.bin."
        )
    if not head.startswith(codecs.BOM_UTF8) and b"\r" not in head:
        return file

    def write(copy: Path) -> None:
        with copy.open("w", encoding="utf-8") as out:
            out.writelines(read_lines(file))

    return corpus.cached([file], "plain text", write)
