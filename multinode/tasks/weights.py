"""Build a task's model, and give it initial weights that depend on the seed alone."""

import warnings
import zlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from multinode.checkpoint.state import whole_shape
from multinode.data import seed_everything
from multinode.errors import InputError
from multinode.tasks import Task, defines
from multinode.tasks.hooks import ParameterGroups
from multinode.tasks.loading import blame, where


def build_model(task: Task, seed: int, shapes_only: bool = False) -> nn.Module:
    """Build the model, on the meta device if the task has initialize() or only the shapes are wanted."""
    torch.manual_seed(seed_everything(seed))  # the GPU's generator too, for a task that builds on it
    net, in_parts = None, defines(task, "initialize")
    with blame(type(task)):
        if in_parts or shapes_only:
            try:
                with torch.device("meta"), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
                    net = task.build_model()
            except (RuntimeError, NotImplementedError):  # a model that loads its weights needs real ones
                if in_parts:
                    raise
        net = task.build_model() if net is None else net
    if not isinstance(net, nn.Module):
        raise InputError(f"{where(task.build_model)}: build_model() must return a torch.nn.Module")
    if not any(weight.requires_grad for weight in net.parameters()):
        raise InputError(f"{where(task.build_model)}: the model has no parameter to train")
    # Trained weights stay fp32 under any --precision. TaskModule casts the frozen ones.
    for tensor in [*(weight for weight in net.parameters() if weight.requires_grad), *net.buffers()]:
        tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    return net.train()


def count_parameters(net: nn.Module) -> tuple[int, int]:
    """The numbers of trained and of frozen parameters."""
    trained = sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
    return trained, sum(weight.numel() for weight in net.parameters()) - trained


def separate_blocks(net: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no weight with anything outside them. The others are sharded with the root."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(weight for part in module.modules() for weight in part.parameters(recurse=False))

    everywhere = uses(net)
    return [
        block
        for block in dict.fromkeys(blocks)
        if (own := uses(block)) and all(everywhere[weight] == count for weight, count in own.items())
        if not isinstance(block, nn.modules.batchnorm._NormBase)  # FSDP shards these layers separately
    ]


@torch.no_grad()
def fill(task: Task, seed: int, name: str, module: nn.Module) -> None:
    """Initialize a module's own tensors. Each module has its own seed, so their order does not matter."""

    def own() -> dict[str, Tensor]:
        return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))

    if not defines(task, "initialize") or not own():
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.contiguous()  # the sharding libraries flatten each weight
        return
    blanks = {}
    for key, tensor in own().items():
        if tensor.is_meta:
            marker = torch.nan if tensor.is_floating_point() else 0
            blank = torch.full(tensor.shape, marker, dtype=tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                blank = nn.Parameter(blank, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, blank)  # unlike to_empty(), this keeps tied weights tied
            blanks[key] = tensor, tensor._version
    own_seed = seed_everything(seed, zlib.crc32(name.encode()))
    if torch.cuda.is_initialized():  # torch.manual_seed() would take milliseconds for each absent device
        torch.cuda.manual_seed(own_seed)
    with blame(type(task)):
        task.initialize(name, module)
    for key, (tensor, version) in blanks.items():
        unset = tensor.isnan().any() if tensor.is_floating_point() else tensor._version == version
        if own()[key] is tensor and unset:
            raise InputError(f"{where(task.initialize)}: initialize() left {name}.{key} unset")


def parameter_groups(task: Task, net: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
    """Matrices and embeddings decay, and biases and norms do not, unless the task says otherwise."""
    groups: dict[str, dict[str, Any]] = {}
    weights = [(name, weight) for name, weight in net.named_parameters() if weight.requires_grad]
    for name, weight in sorted(weights, key=lambda item: len(whole_shape(item[1])) < 2):
        settings: dict[str, Any] = {"weight_decay": weight_decay if len(whole_shape(weight)) > 1 else 0.0}
        if isinstance(task, ParameterGroups):
            with blame(type(task)):
                settings |= task.parameter_group(name)
        axes = len(getattr(weight, "placements", ()))  # a fused optimizer refuses a group with two meshes
        key = repr((sorted(settings.items()), len(whole_shape(weight)) > 1, axes))
        if "lr_scale" in settings:
            settings["lr"] = lr * settings.pop("lr_scale")
        groups.setdefault(key, {"params": []} | settings)["params"].append(weight)
    return list(groups.values())


def own_optimizer(task: Task, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer | None:
    if not defines(task, "optimizer"):
        return None
    ours = {weight for group in groups for weight in group["params"]}
    for name, value in vars(task).items():
        value = list(value.values()) if isinstance(value, dict) else value
        kept = value if isinstance(value, list | tuple | set) else [value]
        if any(isinstance(one, nn.Parameter) and one.requires_grad and one not in ours for one in kept):
            raise InputError(
                f"{where(task.optimizer)}: self.{name} holds parameters that sharding has since replaced, "
                "so they would match none. To choose parameters by name, "
                "inherit from multinode.ParameterGroups."
            )
    with blame(type(task)):
        return task.optimizer(groups, lr)
