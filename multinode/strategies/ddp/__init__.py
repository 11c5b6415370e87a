"""DistributedDataParallel: every rank holds everything, and the gradients are averaged."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.distributed import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.futures import Future

# torch 2.13 has a new name for this argument, which 2.11 does not know.
warnings.filterwarnings("ignore", message="`broadcast_buffers` is deprecated")
# Under channels-last, the gradient of a 1 x 1 or a depthwise convolution has other strides than its weight,
# but only along axes of size 1. Its memory is laid out the same.
warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, (1, |\d+, 1, 1\])")


def options(model: nn.Module) -> dict[str, Any]:
    """The arguments that we pass to DistributedDataParallel."""
    # A bucket is sent once it is full, while the backward pass goes on. A small model, or LoRA's adapters,
    # would fill DDP's 25 MB only at the very end, and then no communication would overlap with compute.
    megabytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad) // 2**20
    return {
        "bucket_cap_mb": max(1, megabytes // 8) if megabytes < 8 * 25 else None,
        "gradient_as_bucket_view": True,  # without it, DDP holds each gradient twice
        "broadcast_buffers": False,  # once before each validation is enough
        "init_sync": False,  # every rank has made the same weights
    }


def bf16_all_reduce(group: Any, bucket: GradBucket) -> Future[Tensor]:
    """torch's bf16 hook under another name, since register_comm_hook() refuses that name without NCCL."""
    return bf16_compress_hook(group, bucket)
