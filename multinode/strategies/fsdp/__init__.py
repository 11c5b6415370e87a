"""FSDP: weights, gradients and optimizer state are all sharded, and a block is gathered while it runs."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_map_only

from multinode.cluster.job import Job
from multinode.errors import InputError
from multinode.strategies.layout import Layout


def make_mesh(job: Job, layout: Layout) -> DeviceMesh:
    return DeviceMesh(job.device.type, layout.mesh(), mesh_dim_names=tuple(layout.axes))


def shard(
    blocks: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    reduce_dtype: torch.dtype,
    keep_whole: bool,
) -> None:
    """Shard each block, for Lightning. The class FSDP in vanilla.py makes the same calls, and says why."""
    policy = MixedPrecisionPolicy(dtype, reduce_dtype, cast_forward_inputs=False)
    for block in blocks:
        prepare(block, mesh, policy)
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=False if keep_whole else None)


def prepare(block: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
    """Call this before fully_shard(block). It works around three things that FSDP gets wrong or refuses."""
    refuse_scalars(block)
    if policy.param_dtype:  # BatchNorm's weights must stay fp32
        for module in block.modules():
            if isinstance(module, nn.modules.batchnorm._NormBase) and not isinstance(module, FSDPModule):
                fully_shard(module, mesh=mesh)
    block.register_forward_hook(lambda module, inputs, output: tree_map_only(Tensor, no_view, output))


def register_step(module: Any, name: str) -> None:
    """Have FSDP gather the weights for a method such as training_step(), as it does for forward().

    On a GPU, FSDP would rebuild each dictionary, list and tuple among the arguments, and a batch of a user's
    class would lose its attributes. So FSDP is shown only a call that has its arguments bound already.
    """
    method, inner = getattr(module, name), f"sharded_{name}"
    setattr(module, inner, lambda call: call())
    register_fsdp_forward_method(module, inner)

    @functools.wraps(method)  # Lightning reads the signature to see which arguments to pass
    def step(*args: Any, **kwargs: Any) -> Any:
        return getattr(module, inner)(functools.partial(method, *args, **kwargs))

    setattr(module, name, step)


def no_view(output: Tensor) -> Tensor:
    # nn.Linear returns a view, which would lose FSDP's hook and its gradients if `x += y` changed it.
    return output.clone() if output._is_view() and output.requires_grad else output


def refuse_scalars(block: nn.Module) -> None:
    if scalars := [name for name, weight in block.named_parameters() if not weight.dim()]:
        raise InputError(
            f"--strategy=fsdp cannot shard the scalar parameter {scalars[0]}: give it shape (1,)"
        )
