"""Turn the entries of a state dictionary into what a checkpoint is made of.

Each rank saves its own shard of each tensor, with the shard's offsets, under the tensor's plain name.
No tensor is gathered.
"""

import copy
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from multinode.errors import InputError

State = dict[str, Any]

# Classes that wrap a model, and the child that is the model. Any other class may name its child in
# `wrapped_child`.
WRAPPERS = dict.fromkeys(["DistributedDataParallel", "DataParallel", "ShardedDataParallel"], "module")
WRAPPERS |= {"AveragedModel": "module", "OptimizedModule": "_orig_mod"}
WRAPPERS |= {"CheckpointWrapper": "_checkpoint_wrapped_module"}


class Chunk(NamedTuple):
    """A rectangular slice, or box, of one tensor in the checkpoint."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]  # of the box's first corner
    tensor: Tensor  # a view, so loading into it changes the live state

    @property
    def box(self) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
        """The chunk's identity, which is equal on all ranks that hold the same slice."""
        return self.key, self.offsets, tuple(self.tensor.shape)


class PerRank(NamedTuple):
    """Marks an entry whose state differs between ranks, such as a streaming loader."""

    value: Any
    restored: bool = True  # if not, it is only saved


class TrainedOnly(NamedTuple):
    """Marks a model whose frozen weights come from elsewhere, as the base of LoRA's adapters does."""

    model: Any


class Sharded:
    """An entry that is saved as chunks. In the checkpoint, the entry's name prefixes their keys."""

    def chunks(self) -> list[Chunk]:
        raise NotImplementedError

    def before_loading(self, saved: Mapping[str, Tensor]) -> None:
        """Make room for what was saved, which is given as meta tensors."""

    def after_loading(self) -> None:
        """Bring any other copy of the chunks up to date."""


class Weights(Sharded):
    """A module's parameters and persistent buffers, whole or as DTensors."""

    other_shapes: Mapping[str, tuple[int, ...]] = {}

    def __init__(self, model: nn.Module, keep_names: bool = False) -> None:
        """With `keep_names`, wrappers inside the model stay in the names."""
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.tied: dict[str, str] = {}  # maps each alias of a shared weight to its first name
        named = list(model.named_modules(remove_duplicate=False) if keep_names else plain_names(model))
        self.modules = dict(named)
        first: dict[Tensor, str] = {}
        for module in model.modules():
            if isinstance(module, FSDPModule):  # after a validation, the root still has its gathered weights
                module.reshard()
        for prefix, module in named:
            for name, weight in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
                if weight in first:
                    self.tied[name] = first[weight]
                else:
                    self.parameters[name], first[weight] = weight, name
            for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False):
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    self.buffers[name] = buffer
        if whole := getattr(model, "whole_model", None):  # a pipeline's stage holds only some of the tensors
            self.other_shapes, self.tied = whole

    def without_frozen(self) -> "Weights":
        trained = copy.copy(self)
        trained.parameters = {
            name: weight for name, weight in self.parameters.items() if weight.requires_grad
        }
        trained.tied = {name: first for name, first in self.tied.items() if first in trained.parameters}
        return trained

    def parameter_chunks(self, name: str) -> list[Chunk]:
        weight = self.parameters[name]
        if hasattr(weight, "ds_id") or getattr(weight, "_fsdp_flattened", None) or hasattr(weight, "_fqns"):
            raise InputError(
                f"cannot save {name}, which ZeRO-3 or FullyShardedDataParallel has flattened. Shard with "
                "fully_shard(), or let that library write its own files inside Checkpoints.writing()."
            )
        return chunks_of(name, weight)

    def chunks(self) -> list[Chunk]:
        parameters = [chunk for name in self.parameters for chunk in self.parameter_chunks(name)]
        return parameters + [chunk for item in self.buffers.items() for chunk in chunks_of(*item)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        own = {name: whole_shape(tensor) for name, tensor in (self.parameters | self.buffers).items()}
        return {**self.other_shapes, **own}


class OptimizerState(Sharded):
    """An optimizer's state, by the names of its parameters."""

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> None:
        self.param_groups, self.parameters = optimizer.param_groups, parameters
        # ZeroRedundancyOptimizer and FairScale's OSS keep this rank's share in an inner optimizer.
        self.optimizer: Optimizer = getattr(optimizer, "optim", optimizer)

    def holders(self) -> dict[str, Tensor]:
        """For each parameter whose state this rank has, its key into optimizer.state."""
        ours = {weight for group in self.optimizer.param_groups for weight in group["params"]}
        return {name: weight for name, weight in self.parameters.items() if weight in ours}

    def elementwise_chunks(self, key: str, name: str, value: Tensor) -> list[Chunk]:
        """The chunks of a state tensor that has the shape of its parameter, such as Adam's exp_avg."""
        return chunks_of(key, value)

    def fields(self) -> Iterator[tuple[str, Tensor, str, Any]]:
        for name, holder in self.holders().items():
            for field, value in self.optimizer.state.get(holder, {}).items():
                if not isinstance(value, Tensor | int | float | None):
                    raise InputError(f"cannot save the optimizer's '{field}', a {type(value).__name__}")
                yield name, holder, field, value

    def chunks(self) -> list[Chunk]:
        chunks = []
        for name, holder, field, value in self.fields():
            if isinstance(value, Tensor) and value.shape == holder.shape:
                chunks += self.elementwise_chunks(f"{name}.{field}", name, value)
            elif isinstance(value, Tensor):  # such as Adam's count of steps
                chunks += chunks_of(f"{name}.{field}", value)
        return chunks

    def numbers(self) -> dict[str, Tensor]:
        """The fields that are Python numbers."""
        return {
            f"{name}.{field}": torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            for name, _, field, value in self.fields()
            if isinstance(value, int | float)
        }

    def set_numbers(self, numbers: Mapping[str, Tensor]) -> None:
        holders = self.holders()
        for key, number in numbers.items():
            name, _, field = key.rpartition(".")
            if name in holders:
                self.optimizer.state[holders[name]][field] = number.item()

    def before_loading(self, saved: Mapping[str, Tensor]) -> None:
        # Create the state by hand. torch would do it by a step with zero gradients, which Adam would count.
        fields: dict[str, dict[str, Tensor]] = {}
        for key, tensor in saved.items():
            name, _, field = key.rpartition(".")
            fields.setdefault(name, {})[field] = tensor
        # For a scalar parameter, exp_avg and step have the same shape. Other parameters show which is which.
        elementwise = {field for name in fields for field, tensor in fields[name].items() if tensor.dim()}
        groups = {weight: group for group in self.optimizer.param_groups for weight in group["params"]}
        for name, holder in self.holders().items():
            group = groups.get(holder, self.optimizer.param_groups[0])
            for field, tensor in fields.get(name, {}).items():
                state: dict[str, Any] = self.optimizer.state[holder]
                if field in state:
                    continue
                if field in elementwise and tuple(tensor.shape) == whole_shape(self.parameters[name]):
                    state[field] = torch.zeros_like(holder, dtype=tensor.dtype)
                else:
                    on_cpu = field == "step" and not (group.get("fused") or group.get("capturable"))
                    state[field] = torch.zeros_like(tensor, device="cpu" if on_cpu else holder.device)


class Loose(Weights):
    """A tensor that belongs to no module, such as a learned temperature."""

    def __init__(self, tensor: Tensor) -> None:
        self.parameters, self.buffers, self.tied, self.modules = {"value": tensor}, {}, {}, {}


def weights_of(model: nn.Module | Weights | TrainedOnly) -> Weights:
    if isinstance(model, TrainedOnly):
        return weights_of(model.model).without_frozen()
    return model if isinstance(model, Weights) else Weights(model)


def sharded_entries(state: State) -> dict[str, Sharded]:
    """The modules, tensors and optimizers of a state."""
    entries: dict[str, Sharded] = {}
    for entry, value in state.items():
        if isinstance(value, nn.Module | Tensor | TrainedOnly):
            entries[entry] = Loose(value) if isinstance(value, Tensor) else weights_of(value)
        elif isinstance(value, Sharded):
            entries[entry] = value
    models = {entry: value for entry, value in entries.items() if isinstance(value, Weights)}
    for entry, value in state.items():
        if isinstance(value, Optimizer):
            entries[entry] = OptimizerState(value, name_parameters(entry, value, models))
            for name, inner in inner_optimizers(value).items():
                entries[f"{entry}_{name}"] = OptimizerState(inner, name_parameters(entry, value, models))
    if dotted := [entry for entry in entries if "." in entry or entry == "number"]:
        raise InputError(f"the state's entry '{dotted[0]}' needs a name with no dot, and not 'number'")
    return entries


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    """A wrapper such as SAM or Lookahead leaves the momentum to another optimizer, which it holds."""
    outer = getattr(optimizer, "optim", optimizer)
    found = {name: value for name, value in vars(outer).items() if isinstance(value, Optimizer)}
    return {name: inner for name, inner in found.items() if inner.state is not outer.state}


def name_parameters(entry: str, optimizer: Optimizer, models: dict[str, Weights]) -> dict[str, Tensor]:
    """Name an optimizer's parameters. If they span several modules, each name begins with its entry's."""
    wanted = {weight for group in optimizer.param_groups for weight in group["params"]}
    together = {f"{e}.{name}": w for e, model in models.items() for name, w in model.parameters.items()}
    for parameters in [*(model.parameters for model in models.values()), together]:
        if wanted <= set(parameters.values()):
            return {name: weight for name, weight in parameters.items() if weight in wanted}
    raise InputError(
        f"the optimizer '{entry}' has a parameter that is in no module of the state. Add its module."
    )


def plain_names(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """named_modules(), as it would be without any wrapper."""
    yield name, module
    wrapped = WRAPPERS.get(type(module).__name__) or getattr(type(module), "wrapped_child", None)
    for child, inner in module._modules.items():
        if inner is None:
            continue
        prefix = name if child == wrapped else f"{name}.{child}".lstrip(".")
        if getattr(type(module), "keeps_names", False):
            yield from inner.named_modules(prefix=prefix, remove_duplicate=False)
        else:
            yield from plain_names(inner, prefix)


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))  # under ZeRO-3, a parameter itself is empty


def chunks_of(key: str, tensor: Tensor) -> list[Chunk]:
    local, offsets = tensor.detach(), (0,) * tensor.dim()
    if isinstance(local, DTensor):
        offsets = tuple(local.__create_chunk_list__()[0].offsets)
        local = local.to_local()
    return [Chunk(key, tuple(tensor.shape), offsets, local)] if local.numel() else []


def flat_chunks(key: str, shape: tuple[int, ...], start: int, values: Tensor) -> list[Chunk]:
    """For a shard that is a range of the flattened tensor, as ZeRO's are."""
    chunks, done = [], 0
    for offsets, size in boxes(shape, start, start + len(values)):
        chunks.append(Chunk(key, shape, offsets, values[done : done + math.prod(size)].view(size)))
        done += math.prod(size)
    return chunks


def boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cut a range of flat positions into offsets and sizes: the rest of a row, whole rows, a row's start."""
    if start < end and not shape:
        yield (), ()
    while start < end and shape:
        row = math.prod(shape[1:])
        index, column = divmod(start, row)
        if column == 0 and (rows := (end - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            stop = min(row, column + end - start)
            yield from (((index, *corner), (1, *size)) for corner, size in boxes(shape[1:], column, stop))
            start += stop - column


def prefixed(entry: str, chunks: list[Chunk]) -> list[Chunk]:
    return [chunk._replace(key=f"{entry}.{chunk.key}") for chunk in chunks]


def number_prefix(entry: str) -> str:
    return "number" if entry == "optimizer" else f"number.{entry}"  # format 1 has only the plain "number"


def own_copy(chunk: Chunk, rank: int, world_size: int) -> Chunk:
    """A chunk under a key of this rank's own, for values that differ between ranks."""
    return chunks_of(f"of_{world_size}_ranks.{rank}.{chunk.key}", chunk.tensor)[0]


def is_plain_tensor(value: Any) -> bool:
    """Whether the value is a tensor that is neither trained nor sharded, such as a buffer."""
    return (
        isinstance(value, Tensor)
        and not isinstance(value, DTensor)
        and not (value.requires_grad and value.is_leaf)
    )


def outline(entries: Mapping[str, Sharded]) -> dict[str, Any]:
    """The parameters, buffers and parameter groups that a resumed script must create before it loads."""
    found: dict[str, Any] = {}
    for entry, value in entries.items():
        if isinstance(value, OptimizerState):
            found[entry] = len(value.param_groups)
        elif isinstance(value, Weights) and not isinstance(value, Loose):
            found[entry] = (
                {name: whole_shape(one) for name, one in value.parameters.items()},
                set(value.buffers),
            )
    return found


def trained_chunks(entries: Mapping[str, Sharded]) -> list[Chunk]:
    """The weights that an optimizer of the state updates, which must be equal on all replicas."""
    optimizers = [value for value in entries.values() if isinstance(value, OptimizerState)]
    trained = {weight for optimizer in optimizers for weight in optimizer.parameters.values()}
    return [
        chunk
        for entry, model in entries.items()
        if isinstance(model, Weights) and not trained.isdisjoint(model.parameters.values())
        for name in model.parameters
        for chunk in prefixed(entry, model.parameter_chunks(name))
    ]


def layout(chunks: list[Chunk]) -> bytes:
    """A hash that is equal on ranks that hold the same boxes of the same tensors."""
    return hashlib.sha256(repr([chunk.box for chunk in chunks]).encode()).digest()
