"""Which samples a step trains on: a function of the seed and the step alone, so resuming replays nothing."""

import functools
import random


def sample_at(position: int, size: int, seed: int) -> int:
    """The sample at this position of an endless stream that is one shuffled epoch after another.

    A shuffled list of a billion indices would take gigabytes in every rank. A Feistel network is a
    shuffle that can be read at any place: it permutes the numbers below a power of four.
    """
    epoch, index = divmod(position, size)
    bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = 2**bits - 1
    while True:
        left, right = index >> bits, index & mask
        for key in round_keys(seed, epoch):
            mixed = (right + key) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % 2**64
            left, right = right, left ^ (mixed >> 64 - bits)
        index = left << bits | right
        if index < size:  # else go round again, which keeps it a permutation
            return index


@functools.lru_cache(maxsize=8)
def round_keys(seed: int, epoch: int) -> list[int]:
    generator = random.Random(f"{seed} {epoch}")
    return [int(generator.random() * 2**53) for _ in range(4)]  # Python promises never to change random()


def evenly_spread(size: int, count: int) -> range | list[int]:
    """The samples to validate on. A count of 0 means all."""
    return [number * size // count for number in range(count)] if 0 < count < size else range(size)
