"""Which samples a step trains on: a function of the seed and the step alone, so resuming replays nothing."""

import functools
import itertools
import random
from collections.abc import Iterator

from multinode.cluster.job import Job
from multinode.errors import InputError


class StepSampler:
    """A DataLoader's batch_sampler, for this rank's batches of the steps after `done`. It never ends.

    `share` is the data-parallel rank and world size, if those differ from the job's.
    """

    def __init__(
        self,
        job: Job,
        size: int,
        *,
        batch_size: int,
        global_batch_size: int,
        seed: int,
        done: int = 0,
        share: tuple[int, int] | None = None,
    ) -> None:
        self.size, self.batch_size, self.seed, self.done = size, batch_size, seed, done
        self.rank, self.ranks = share or (job.rank, job.world_size)
        if min(size, batch_size, global_batch_size) < 1 or global_batch_size % (batch_size * self.ranks):
            raise InputError(
                f"cannot make batches of {batch_size} on {self.ranks} ranks, with a global batch size of "
                f"{global_batch_size}, from {size} samples. The global batch size must be a multiple of "
                "the batch size times the number of ranks."
            )
        self.accumulation = global_batch_size // (batch_size * self.ranks)

    def __iter__(self) -> Iterator[list[int]]:
        for number in itertools.count(self.done * self.accumulation):
            yield [sample_at(position, self.size, self.seed) for position in self.positions(number)]

    def positions(self, number: int) -> range:
        """Where this rank's n-th batch lies in the stream of all samples."""
        first = (number * self.ranks + self.rank) * self.batch_size
        return range(first, first + self.batch_size)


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
        if index < size:  # a larger value is permuted again (cycle walking)
            return index


@functools.lru_cache(maxsize=8)
def round_keys(seed: int, epoch: int) -> list[int]:
    generator = random.Random(f"{seed} {epoch}")
    return [int(generator.random() * 2**53) for _ in range(4)]  # Python promises never to change random()


def evenly_spread(size: int, count: int) -> range | list[int]:
    """The samples to validate on. A count of 0 means all."""
    return [number * size // count for number in range(count)] if 0 < count < size else range(size)
