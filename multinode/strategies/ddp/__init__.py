"""DistributedDataParallel: every rank holds everything, and the gradients are averaged."""

import functools
import warnings
from typing import Any

from torch.optim import Optimizer

from multinode.tasks.model import Model


def options(model: Model) -> dict[str, Any]:
    # torch 2.13 has a new name for this argument, which 2.11 does not know.
    warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
    return {
        "find_unused_parameters": model.task.unused_parameters,  # else DDP waits for their gradients
        "gradient_as_bucket_view": True,  # else it holds each gradient twice
        "broadcast_buffers": False,  # once before each validation is enough
        "init_sync": False,  # every rank has made the same weights
    }


def keep_gradients_in_buckets(optimizer: Optimizer, model: Model) -> None:
    """Set to None, gradients would accumulate in new memory beside DDP's buckets."""
    if not model.task.unused_parameters:  # for those, a gradient of zero and none at all differ
        optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)  # type: ignore[method-assign]
