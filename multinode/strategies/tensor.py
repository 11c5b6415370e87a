"""Tensor parallel: the ranks of a group get the same samples, and each holds a slice of every large matrix.

A column-wise layer gives each rank some of the heads, or some of the MLP's features. The row-wise layer after
it takes just those, and one all-reduce adds the results up. So a block costs two all-reduces each way.
"""

import contextlib
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from multinode.errors import InputError

Plan = dict[nn.Module, ParallelStyle]


class StackedQKV(ParallelStyle):
    """Split a matrix that stacks q, k and v by its heads. ColwiseParallel would give rank 0 only queries.

    The weight stays in the checkpoint's layout. A pass gathers it, and takes this rank's heads of all three.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        for name, weight in list(module.named_parameters()):
            shard = distribute_tensor(weight, device_mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(shard, weight.requires_grad))
        rank, ranks = device_mesh.get_local_rank(), device_mesh.size()

        def own_heads(weight: DTensor) -> Tensor:
            whole = weight.full_tensor(grad_placements=[Partial()])  # each rank has a part of its gradient
            return whole.unflatten(0, (3, ranks, -1))[:, rank].flatten(0, 1)

        def forward(x: Tensor) -> Tensor:
            x = DTensor.from_local(x, device_mesh, [Replicate()]).to_local(grad_placements=[Partial()])
            return F.linear(
                x, own_heads(module.weight), None if module.bias is None else own_heads(module.bias)
            )

        module.forward = forward
        return module


STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "stacked_qkv": StackedQKV,
    "embedding": functools.partial(RowwiseParallel, input_layouts=Replicate()),
    "logits": functools.partial(ColwiseParallel, use_local_output=False),  # the loss takes sharded logits
    # The other names come from transformers' plans. The last one is for a norm that acts on each head.
    **dict.fromkeys(
        ["colwise_gather_output", "colwise_rep"],
        functools.partial(ColwiseParallel, output_layouts=Replicate()),
    ),
    **dict.fromkeys(
        ["rowwise_split_input", "rowwise_rep"], functools.partial(RowwiseParallel, input_layouts=Replicate())
    ),
    "replicated_with_grad_allreduce": functools.partial(
        SequenceParallel, sequence_dim=0, use_local_output=True
    ),
}


def resolve(net: nn.Module, patterns: Mapping[str, ParallelStyle | str]) -> Plan:
    """The style of each module. In a name, * stands for one part, as in blocks.*.mlp_in."""
    plan: Plan = {}
    for pattern, style in patterns.items():
        wanted = re.escape(pattern).replace(r"\*", "[^.]*")
        modules = [module for name, module in net.named_modules() if re.fullmatch(wanted, name)]
        if not modules:
            raise InputError(
                f"the plan for --tensor_parallel names {pattern}, and the model has no such module"
            )
        if isinstance(style, str) and style not in STYLES:
            raise InputError(f"--tensor_parallel has no style '{style}', which the plan gives to {pattern}")
        plan |= {module: STYLES[style]() if isinstance(style, str) else style for module in modules}  # type: ignore[operator]
    return plan


def split_sizes(net: nn.Module, plan: Plan) -> dict[str, int]:
    """The output sizes that must divide evenly, since they reach the next layer as plain slices."""
    return {
        f"the outputs of {name}": module.out_features
        for name, module in net.named_modules()
        if isinstance(style := plan.get(module), ColwiseParallel) and isinstance(module, nn.Linear)
        if style.use_local_output and style.output_layouts != (Replicate(),)
    }


def parallelize(block: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
    """Shard the planned modules of a block that has its weights, before fully_shard() does."""
    owners: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in block.modules():
        for name, weight in module.named_parameters(recurse=False):
            owners.setdefault(weight, []).append((module, name))
    for module in list(block.modules()):
        if (style := plan.pop(module, None)) and list(module.parameters()):  # another stage may hold them
            # Every rank has made the same weights, so none has to send them.
            parallelize_module(module, mesh, style, src_data_rank=None)
    # parallelize_module() has untied the tied weights, so we tie them again.
    for tied in (places for places in owners.values() if len(places) > 1):
        weights = [getattr(*place) for place in tied]
        if len({getattr(weight, "placements", None) for weight in weights}) > 1:
            raise InputError("the plan for --tensor_parallel must shard the layers of a tied weight alike")
        for module, name in tied:
            setattr(module, name, weights[0])
    keep_logits_sharded()


@functools.cache
def keep_logits_sharded() -> contextlib.ExitStack:
    """Enter loss_parallel() and never leave it, since the backward passes need it too.

    Without it, cross_entropy() would gather the logits.
    """
    (stack := contextlib.ExitStack()).enter_context(loss_parallel())
    return stack
