"""From the summed gradient to one that the optimizer may take."""

from collections.abc import Callable

from torch import Tensor, nn

from multinode.optim.norm import by_mesh, total_norm
from multinode.optim.scaler import Scaler


def clip(
    model: nn.Module, max_norm: float, scaler: Scaler, norm_of: Callable[[], Tensor] | None = None
) -> Tensor:
    """clip_grad_norm_(), for a model that may lie on several meshes. Returns the norm before clipping.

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
