"""Unscale and clip the accumulated gradient before the optimizer's step."""

from collections.abc import Callable

from torch import Tensor, nn

from multinode.optim.norm import by_mesh, total_norm
from multinode.optim.scaler import Scaler


def clip(
    model: nn.Module, max_norm: float, scaler: Scaler, norm_of: Callable[[], Tensor] | None = None
) -> Tensor:
    """Like clip_grad_norm_(), but the weights may be on several device meshes. Returns the unclipped norm.

    Under fp16 or --skip_bad_steps, it also unscales the gradient, and drops one that is not finite.
    """
    scaler.unscale(model)
    weights = list(model.parameters())
    norm = norm_of() if norm_of else total_norm(weights)
    if max_norm:
        for group in by_mesh(weights):
            nn.utils.clip_grads_with_norm_(group, max_norm, norm)
    scaler.update(norm, model)
    return norm
