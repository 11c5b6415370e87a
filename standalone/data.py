"""The text, and which rank gets which samples. Put your own datasets into load_datasets()."""

import itertools
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from flags import Flags, refuse


class Windows(Dataset):
    """Each sample is seq_len tokens, and as its targets the tokens that follow them."""

    def __init__(self, tokens: Tensor, seq_len: int) -> None:
        self.windows = tokens.unfold(0, seq_len + 1, seq_len)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.windows[index].long()
        return window[:-1], window[1:]


def load_datasets(flags: Flags) -> tuple[Windows, Windows]:
    """Train on the text, but for its last tenth or its last 2,048 samples, which are for validation."""
    if flags.data and not Path(flags.data).is_file():
        refuse(f"--data={flags.data} is not a file")
    files = [Path(flags.data)] if flags.data else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray().join(file.read_bytes() for file in files)
    held_out = min(len(text) // 10, 2048 * flags.seq_len + 1)
    if held_out <= flags.seq_len:
        refuse(f"--data={flags.data} has {len(text)} bytes, too few for --seq_len={flags.seq_len}")
    tokens = torch.frombuffer(text, dtype=torch.uint8)
    return Windows(tokens[:-held_out], flags.seq_len), Windows(tokens[-held_out:], flags.seq_len)


class EndlessSampler(Sampler[int]):
    """One shuffled epoch after another, dealt out to the ranks like cards, beginning at sample `start`.

    DistributedSampler can only begin at the start of an epoch, so a resumed run would see samples again.
    """

    def __init__(self, size: int, seed: int, start: int, rank: int, world_size: int) -> None:
        self.size, self.seed, self.start = size, seed, start
        self.rank, self.world_size = rank, world_size

    def __iter__(self) -> Iterator[int]:
        first_epoch, offset = divmod(self.start, self.size)
        order = itertools.chain.from_iterable(map(self.shuffled, itertools.count(first_epoch)))
        return itertools.islice(order, offset + self.rank, None, self.world_size)

    def shuffled(self, epoch: int) -> list[int]:
        generator = torch.Generator().manual_seed(self.seed + epoch)
        return torch.randperm(self.size, generator=generator).tolist()


class Padded(Dataset):
    """Add to each sample whether it counts. Those past the end of the dataset do not."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self.dataset[index % len(self.dataset)], index < len(self.dataset)


def train_loader(dataset: Any, flags: Flags, done: int, rank: int = 0, world_size: int = 1) -> DataLoader:
    """This rank's batches after `done` steps. A step has the same samples on any number of ranks."""
    sampler = EndlessSampler(len(dataset), flags.seed, done * flags.global_batch_size, rank, world_size)
    return DataLoader(dataset, flags.batch_size, sampler=sampler, pin_memory=torch.cuda.is_available())


def val_loader(dataset: Any, flags: Flags, rank: int = 0, world_size: int = 1) -> DataLoader:
    """This rank's share. All shares are equally long, since a sharded model needs every rank in each pass.

    DistributedSampler pads too, but does not say where, so some samples would count twice.
    """
    padded_size = math.ceil(len(dataset) / world_size) * world_size
    return DataLoader(Padded(dataset), flags.batch_size, sampler=range(rank, padded_size, world_size))
