"""The calls to FairScale that both scripts make."""

import math

from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.optim import OSS
from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.optim.scaler import Scaler
from multinode.strategies.engine import need_enough_tensors


def wrap(module: nn.Module, plain: Optimizer, world_size: int) -> tuple[ShardedDataParallel, OSS]:
    need_enough_tensors(plain.param_groups, world_size)
    # OSS builds an optimizer of this class over this rank's parameters. The groups carry all its settings.
    optimizer = OSS(plain.param_groups, optim=type(plain), lr=plain.defaults["lr"])
    wrapped = ShardedDataParallel(
        module,
        optimizer,
        reduce_buffer_size=0,  # with buckets, optimizer.zero_grad() leaves wrong gradients behind
        broadcast_buffers=False,  # once before each validation is enough
        sync_models_at_startup=False,  # every rank has made the same weights
        auto_refresh_trainable=False,  # otherwise FairScale checks every parameter in every pass
        warn_on_trainable_params_changed=False,
    )
    return wrapped, optimizer


def clip(module: nn.Module, optimizer: OSS, max_norm: float, scaler: Scaler) -> Tensor:
    scaler.unscale(module)
    # torch's own function would see only the gradients that this rank has kept.
    norm: Tensor = optimizer.clip_grad_norm(max_norm or math.inf)
    scaler.update(norm, module)
    return norm
