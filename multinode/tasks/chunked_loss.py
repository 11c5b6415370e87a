"""The output layer and its cross-entropy in chunks, so that the logits of a whole batch never exist.

With a vocabulary of 50,000 they are the largest tensor of a step. Each chunk's gradients are computed at
once, in the forward pass, so nothing is computed twice.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

CHUNKS, LEAST_ROWS = 8, 256  # each chunk passes over the whole weight, so small ones are slow
LEAST_VOCABULARY = 4096


def can_chunk(head: Any, device: torch.device) -> bool:
    """Whether the loss of this output layer can be computed in chunks.

    Tensor parallel shards the logits instead. Under fp16, the gradients would be computed before the loss is
    scaled, and the small ones would round to zero.
    """
    fp16 = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    plain = type(head) is nn.Linear and head.bias is None and not isinstance(head.weight, DTensor)
    return plain and head.out_features >= LEAST_VOCABULARY and not fp16


@torch.compiler.disable(recursive=False)  # under --compile, only softmax_loss() is compiled
def chunked_loss(
    head: Any, run_model: Callable[[], Tensor], targets: Tensor, rows: Tensor | None = None
) -> Tensor:
    """Run the model with an output layer that returns the mean loss, over all positions or over `rows`.

    The loss is computed inside that layer's forward(), because under ZeRO-3 the weight exists only there.
    """

    @torch.compiler.disable(recursive=False)
    def forward(x: Tensor) -> Tensor:
        x, kind = x.flatten(0, -2), x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        x = x if rows is None else x.index_select(0, rows)
        return LinearCrossEntropy.apply(x.to(dtype), head.weight, targets, torch.is_grad_enabled())

    head.forward = forward
    try:
        return run_model()
    finally:
        del head.forward


class LinearCrossEntropy(torch.autograd.Function):
    """torch has such a function from version 2.13 on, but we also support 2.11."""

    @staticmethod
    @torch.compiler.disable(recursive=False)
    def forward(context: Any, x: Tensor, weight: Tensor, targets: Tensor, training: bool) -> Tensor:
        rounded, size = weight.to(x.dtype), max(LEAST_ROWS, -(-len(x) // CHUNKS))
        total, x_gradients = x.new_zeros((), dtype=torch.float32), []
        weight_gradient = (
            torch.zeros_like(weight, dtype=torch.float32) if training and weight.requires_grad else None
        )
        for inputs, wanted in zip(x.split(size), targets.split(size), strict=True):
            loss, gradient = softmax_loss(F.linear(inputs, rounded), wanted)
            total += loss
            x_gradients += [gradient @ rounded] if training else []
            if weight_gradient is not None and x.dtype == torch.float32:
                weight_gradient.addmm_(gradient.T, inputs)
            elif weight_gradient is not None:  # summed in fp32, which keeps the small parts
                weight_gradient += gradient.T @ inputs
            del gradient  # otherwise it would stay in memory beside the next chunk's logits
        context.gradients = x_gradients, weight_gradient
        return total / len(x)

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        x_gradients, weight_gradient = vars(context).pop("gradients")
        x_gradient = torch.cat(x_gradients)
        scale = scale / len(x_gradient)
        return (
            x_gradient.mul_(scale),
            None if weight_gradient is None else weight_gradient.mul_(scale),
            None,
            None,
        )


def softmax_loss(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy, and its gradient."""
    log_probabilities, places = logits.log_softmax(-1, dtype=torch.float32), targets[:, None]
    picked = log_probabilities.gather(1, places)
    return -picked.sum(), log_probabilities.exp_().scatter_(1, places, picked.expm1()).to(logits.dtype)
