"""Split a model by tensor and context parallel as its blocks get their weights, ready for fully_shard()."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from multinode.strategies import context, pipeline, tensor
from multinode.strategies.layout import Layout


def blocks(model: Any, layout: Layout, mesh: DeviceMesh, device: torch.device) -> Iterator[nn.Module]:
    """Yield the blocks of a TaskModule or a Stage one by one, so that no rank holds the whole model."""
    whole = model.model if isinstance(model, pipeline.Stage) else model
    if layout.context > 1:
        context.parallelize(whole.net, layout)
    plan = tensor.resolve(whole.net, whole.task.tensor_plan(whole.net)) if layout.tensor > 1 else {}
    for block in model.materialize_blocks(device):
        if layout.tensor > 1:
            tensor.parallelize(block, plan, mesh["tensor"])
        yield block
