"""Several datasets, drawn from by weight."""

from collections.abc import Sequence
from fractions import Fraction
from math import lcm
from typing import Any

from torch.utils.data import ConcatDataset

from multinode.data.sampler import sample_at
from multinode.errors import InputError

LONGEST_ROUND = 100_000  # samples


class Mixture(ConcatDataset[Any]):
    """The sources take turns in a fixed round, and each goes through shuffled epochs of its own."""

    def __init__(self, datasets: Sequence[Any], weights: Sequence[float]) -> None:
        super().__init__(datasets)
        shares = [Fraction(weight / sum(weights)).limit_denominator(LONGEST_ROUND) for weight in weights]
        length = min(LONGEST_ROUND, lcm(*(share.denominator for share in shares)))
        # How many samples each source gives in a round.
        self.turns = [round(share * length) for share in shares]
        if len(weights) != len(datasets) or min(self.turns) < 1:
            raise InputError(
                f"each source needs a weight of at least 1/{LONGEST_ROUND:,} of all, not {weights}"
            )
        # Spread each source's turns evenly, so that every batch has nearly the requested shares.
        spread = (
            ((n + 0.5) / turns, source, n) for source, turns in enumerate(self.turns) for n in range(turns)
        )
        self.round = [(source, turn) for _, source, turn in sorted(spread)]

    def sample_at(self, position: int, seed: int) -> int:
        rounds, place = divmod(position, len(self.round))
        source, turn = self.round[place]
        size = len(self.datasets[source])  # type: ignore[arg-type]
        index = sample_at(rounds * self.turns[source] + turn, size, seed + source)
        return self.cumulative_sizes[source] - size + index
