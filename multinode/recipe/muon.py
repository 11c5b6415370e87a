"""--optimizer=muon: which of a model's parameters get Muon. The others get AdamW."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from multinode.errors import InputError
from multinode.optim.muon import Muon
from multinode.recipe.flags import Flags
from multinode.tasks import Task
from multinode.tasks.loading import blame
from multinode.tasks.weights import parameter_groups

EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d


def make_muon(flags: Flags, task: Task, net: nn.Module) -> Muon:
    dtype = torch.bfloat16 if flags.precision == "bf16" else torch.float32  # fp16 is for GPUs without bf16
    # Under FairScale, each rank's optimizer has different weights. Under Horovod, torch's process group uses
    # gloo, so computing all updates on every GPU is quicker than sending them through the CPUs.
    shares_work = flags.strategy not in ("fairscale", "horovod")
    replicated = shares_work and dist.is_initialized() and dist.get_world_size() > 1
    betas = flags.beta1, flags.beta2
    return Muon(split_groups(flags, task, net), flags.lr, betas, flags.eps, dtype, replicated)


def describe(flags: Flags, task: Task, net: nn.Module) -> str:
    """A line for the printed plan."""
    weights = [w for group in split_groups(flags, task, net) if group["muon"] for w in group["params"]]
    parameters = sum(weight.numel() for weight in weights)
    return f"Muon trains {len(weights)} matrices with {parameters:,} parameters, and AdamW the rest."


def split_groups(flags: Flags, task: Task, net: nn.Module) -> list[dict[str, Any]]:
    """The usual groups, each divided in two. A task's parameter_group() may have set "muon" itself."""
    hidden, groups = hidden_matrices(task, net), []
    for group in parameter_groups(task, net, flags.lr, flags.weight_decay):
        if group.get("muon") and group["params"][0].dim() < 2:
            raise InputError('parameter_group() gives "muon": True to a parameter that is not a matrix')
        for muon in (True, False):
            if weights := [w for w in group["params"] if bool(group.get("muon", w in hidden)) == muon]:
                groups.append(group | {"params": weights, "muon": muon})
    if not any(group["muon"] for group in groups):
        raise InputError(
            "--optimizer=muon found no hidden matrix to train, since the first and the last layer are left "
            'to AdamW. Use --optimizer=adamw, or choose matrices with "muon": True in parameter_group().'
        )
    return groups


def hidden_matrices(task: Task, net: nn.Module) -> set[Tensor]:
    """The blocks' matrices, without embeddings and the first and last layers, which do better with AdamW."""
    layers = [module for module in net.modules() if matrices(module)]
    outer = layers[:1] + layers[-1:] + [layer for layer in layers if isinstance(layer, EMBEDDINGS)]
    with blame(type(task)):
        blocks = list(task.blocks(net)) or [net]
    inside = {weight for block in blocks for layer in block.modules() for weight in matrices(layer)}
    return inside - {weight for layer in outer for weight in matrices(layer)}


def matrices(module: nn.Module) -> list[Tensor]:
    """A module's own matrices. Bias tables, depthwise filters and stacked experts are not one linear map."""
    if isinstance(module, CONVOLUTIONS):
        return [w for w in module.parameters(recurse=False) if w.dim() > 2 and module.groups == 1]
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return []
    return [w for name, w in module.named_parameters(recurse=False) if w.dim() == 2 and "weight" in name]
