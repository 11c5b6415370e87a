"""The gradient's norm across several device meshes, as under tensor parallel, which torch cannot compute."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def by_mesh(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    """The weights that have a gradient, grouped by the axes of the mesh that it is sharded over."""
    groups: dict[object, list[Tensor]] = {}
    for weight in weights:
        if (gradient := weight.grad) is not None:
            key = (gradient.device_mesh, sharded_axes(gradient)) if isinstance(gradient, DTensor) else None
            groups.setdefault(key, []).append(weight)
    return list(groups.values())


def sharded_axes(tensor: DTensor) -> tuple[int, ...]:
    return tuple(axis for axis, how in enumerate(tensor.placements) if not how.is_replicate())


def total_norm(weights: Iterable[Tensor]) -> Tensor:
    norms = [norm_on_one_mesh([weight.grad for weight in group]) for group in by_mesh(weights)]
    return norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)


def norm_on_one_mesh(gradients: list[Any]) -> Tensor:
    if not isinstance(first := gradients[0], DTensor):
        return nn.utils.get_total_norm(gradients)
    square = nn.utils.get_total_norm([gradient.to_local() for gradient in gradients]) ** 2
    for axis in sharded_axes(first):  # a rank has only the norm of its shards
        dist.all_reduce(square, group=first.device_mesh.get_group(axis))
    return square.sqrt()
