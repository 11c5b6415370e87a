"""Context parallel: each rank of a group has one part of every sequence.

Only attention mixes positions. Just before it, the ranks exchange their parts, so that each has all positions
of some heads, and afterwards they exchange them back. This is DeepSpeed-Ulysses, and it is exact.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from multinode.strategies.layout import Layout

HEADS, POSITIONS = 1, 2  # q, k and v are batch, head, position, feature


def parallelize(net: Any, layout: Layout) -> None:
    """For the two built-in architectures, whose attention is a method attend(q, k, v)."""
    group = dist.new_subgroups_by_enumeration(layout.groups("context"))[0]
    for module in net.modules():
        if hasattr(module, "attend"):
            module.attend = functools.partial(attend_to_all_positions, module.attend, group)
    if isinstance(getattr(net, "positions", None), nn.Embedding):  # Llama adds positions in attend()
        part = group.rank()
        net.positions.register_forward_pre_hook(lambda _, inputs: inputs[0] + part * len(inputs[0]))


def attend_to_all_positions(
    attend: Callable[..., Tensor], group: Any, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    if k.size(HEADS) % group.size():  # there are too few key and value heads to divide among the ranks
        k, v = (shared.repeat_interleave(q.size(HEADS) // k.size(HEADS), HEADS) for shared in (k, v))
    mixed = attend(*(exchange(part, group, split=HEADS, join=POSITIONS) for part in (q, k, v)))
    return exchange(mixed, group, split=POSITIONS, join=HEADS)


def exchange(x: Tensor, group: Any, split: int, join: int) -> Tensor:
    received = AllToAll.apply(torch.stack(x.chunk(group.size(), split)), group)
    return torch.cat(received.unbind(), join)


class AllToAll(torch.autograd.Function):
    """Send slice i to rank i. The exchange is its own inverse, so the backward pass repeats it."""

    @staticmethod
    def forward(context: Any, slices: Tensor, group: Any) -> Tensor:
        context.group, slices = group, slices.contiguous()
        dist.all_to_all_single(received := torch.empty_like(slices), slices, group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return AllToAll.apply(gradient, context.group), None
