"""The host of each rank, and the grouping of ranks into nodes. Nothing here needs torch."""

from collections.abc import Sequence
from typing import NamedTuple


class Ranks(NamedTuple):
    hosts: tuple[str, ...]  # the hostname of each rank
    slurm_nodes: tuple[str, ...]  # Slurm's name for each rank's node; --exclude needs it, and it may differ

    def name(self, ranks: Sequence[int]) -> str:
        """Name ranks for a message, as in "rank 2 on gcn2, rank 3 on gcn2"."""
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return ", ".join(f"rank {rank} on {self.hosts[rank]}" for rank in ranks[:8]) + more

    def node_of(self, rank: int) -> list[int]:
        """All ranks on the same node as `rank`, including `rank`."""
        return [other for other, host in enumerate(self.hosts) if host == self.hosts[rank]]

    def is_first_on_its_node(self, rank: int) -> bool:
        return self.hosts.index(self.hosts[rank]) == rank


def by_node(hosts: Sequence[str]) -> list[list[int]]:
    """The ranks of each node. A node's ranks need not be consecutive, and nodes may differ in size."""
    nodes: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        nodes.setdefault(host, []).append(rank)
    return list(nodes.values())


def are_consecutive(hosts: Sequence[str]) -> bool:
    """Whether the ranks of each node follow one another, as under --distribution=block."""
    return sum(by_node(hosts), []) == list(range(len(hosts)))
