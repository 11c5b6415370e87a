"""FSDP: weights, gradients and optimizer state are all sharded, and a block is gathered while it runs."""

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_map_only

from multinode.cluster.job import Job
from multinode.errors import InputError
from multinode.tasks.model import Model


def shard(model: Model, job: Job) -> None:
    """Make the weights block by block, so that no process ever holds the whole model."""
    if scalars := [name for name, shape in model.shapes.items() if not shape]:
        raise InputError(
            f"--strategy=fsdp cannot shard the scalar parameter {scalars[0]}: give it shape (1,)"
        )
    if model.flags.hybrid_shard:  # a row of the mesh is a node
        mesh = DeviceMesh(job.device.type, job.nodes, mesh_dim_names=("replicate", "shard"))
    else:
        mesh = DeviceMesh(job.device.type, list(range(job.world_size)))
    # Weights travel in bf16, but summing gradients in it would lose their small parts.
    # The inputs are left to autocast: FSDP would also round targets and positions.
    dtype = torch.bfloat16 if model.flags.precision == "bf16" else None
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard_part(part: nn.Module) -> None:
        for module in part.modules() if dtype else []:  # BatchNorm's weights must match its statistics
            if isinstance(module, nn.modules.batchnorm._NormBase) and not isinstance(module, FSDPModule):
                fully_shard(module, mesh=mesh)
        if not isinstance(part, FSDPModule):
            part.register_forward_hook(lambda module, inputs, output: tree_map_only(Tensor, no_view, output))
            fully_shard(part, mesh=mesh, mp_policy=policy)

    model.materialize(job.device, shard_part)


def no_view(output: Tensor) -> Tensor:
    # nn.Linear returns a view. Changed in place, as by `x += y`, it would lose FSDP's hook and its gradients.
    return output.clone() if output._is_view() and output.requires_grad else output


def before_backward(model: Model, last: bool) -> None:
    # Gradients are always reduced inside a node. set_requires_gradient_sync(False) would spare that,
    # but keep them whole on every GPU. Between nodes, the step's last batch is enough.
    if model.flags.hybrid_shard:
        assert isinstance(model, FSDPModule)
        model.set_requires_all_reduce(last)
