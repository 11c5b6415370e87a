"""How the ranks are arranged along the axes of parallelism. Nothing here needs torch."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Neighbouring ranks share the axis with the most traffic: tensor, then context, data and pipeline."""

    nodes: tuple[tuple[int, ...], ...]  # the ranks of each node
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sharding: str = "none"  # FSDP's: "none", "node" or "all"

    @property
    def world_size(self) -> int:
        return sum(map(len, self.nodes))

    @property
    def splits_model(self) -> bool:
        return self.data < self.world_size

    @property
    def data(self) -> int:
        """How many ranks get different samples."""
        return self.world_size // (self.tensor * self.pipeline * self.context)

    @property
    def shard(self) -> int:
        """How many ranks FSDP shards a weight over. Context parallel ranks count, like data ranks."""
        copies = self.data * self.context
        return {"none": 1, "node": math.gcd(copies, len(self.nodes[0]) // self.tensor), "all": copies}[
            self.sharding
        ]

    @property
    def axes(self) -> dict[str, int]:
        """The names and sizes of the device mesh. An axis of size 1 would only add process groups."""
        sizes = {"pipeline": self.pipeline, "replicate": self.data * self.context // self.shard}
        sizes |= {"shard": self.shard, "tensor": self.tensor}
        return {name: size for name, size in sizes.items() if size > 1 or name == "shard"}

    @property
    def fsdp_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.axes if name in ("replicate", "shard"))

    def mesh(self) -> np.ndarray:
        ranks = np.concatenate(self.nodes) if self.sharding == "node" else np.arange(self.world_size)
        return ranks.reshape(*self.axes.values())

    def groups(self, axis: str) -> list[list[int]]:
        """The ranks that differ only along this axis."""
        sizes = {"pipeline": self.pipeline, "data": self.data, "context": self.context, "tensor": self.tensor}
        ranks = np.arange(self.world_size).reshape(*sizes.values())
        return np.moveaxis(ranks, list(sizes).index(axis), -1).reshape(-1, sizes[axis]).tolist()

    def place(self, rank: int, axis: str) -> int:
        return next(group.index(rank) for group in self.groups(axis) if rank in group)
