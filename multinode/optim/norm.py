"""The norm of a gradient whose tensors lie on two meshes, as under tensor parallel. torch refuses those."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def by_mesh(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    """The weights that have a gradient, grouped by the axes of the mesh that it is sharded over."""
    groups: dict[object, list[Tensor]] = {}
    for weight in weights:
        if weight.grad is not None:
            key = getattr(weight.grad, "device_mesh", None), sharded_axes(weight.grad)
            groups.setdefault(key, []).append(weight)
    return list(groups.values())


def sharded_axes(tensor: Tensor) -> tuple[int, ...]:
    return tuple(axis for axis, how in enumerate(getattr(tensor, "placements", ())) if not how.is_replicate())


def total_norm(weights: Iterable[Tensor]) -> Tensor:
    squares = []
    for group in by_mesh(weights) or [[]]:
        gradients: list[Any] = [weight.grad for weight in group]
        shards = [one.to_local() if isinstance(one, DTensor) else one for one in gradients]
        square = nn.utils.get_total_norm(shards) ** 2
        if gradients:  # a rank has only the norm of its shards
            for axis in sharded_axes(gradients[0]):
                dist.all_reduce(square, group=gradients[0].device_mesh.get_group(axis))
        squares.append(square)
    return torch.stack(squares).sum().sqrt()
