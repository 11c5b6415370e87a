"""Trace the memory of one forward and backward pass of the real model, on fake tensors that hold no data."""

import contextlib
import copy
import inspect
import itertools
import logging
import sys
import traceback
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from multinode.recipe.flags import Flags
from multinode.strategies import context, pipeline, tensor
from multinode.strategies.layout import Layout
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import separate_blocks


@dataclass
class Trace:
    """The sizes that were traced for one rank, before FSDP shards anything."""

    trained: int = 0  # parameters
    frozen: int = 0  # bytes
    root: int = 0  # parameters outside the blocks
    block: int = 0  # parameters of the largest block
    # After each operation, in bytes: activations, autocast's copies of weights, and the gradients so far of
    # the root and of the blocks.
    moments: list[tuple[int, int, int, int]] = field(default_factory=list)
    kept: int = 0  # bytes of activations at the end of the forward pass
    sent: int = 0  # bytes to the next stage
    exchanged: int = 0  # bytes that context parallel exchanges


class Watching(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it is freed."""

    def __init__(self, trace: Trace, net: nn.Module, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.trace, self.counts = trace, [0, 0, 0, 0]
        self.weights = {id(local(weight).untyped_storage()) for weight in net.parameters()}
        self.seen = set(self.weights)
        self.in_blocks = {weight for block in blocks for weight in block.parameters()}
        for weight in net.parameters():
            size = local(weight).numel()
            trace.root += size * (weight not in self.in_blocks)
            if weight.requires_grad:
                trace.trained += size
                weight.register_post_accumulate_grad_hook(self.take_gradient)
            else:
                trace.frozen += size * weight.element_size()
        trace.block = max((sum(local(w).numel() for w in block.parameters()) for block in blocks), default=0)

    def take_gradient(self, weight: Tensor) -> None:
        self.counts[2 + (weight in self.in_blocks)] += 4 * local(weight).numel()
        weight.grad = None  # memory.py adds the gradients, since each strategy keeps them differently

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then calls this method again with the local shard
        result = operation(*args, **kwargs or {})
        callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 12)
        if any("_sharding_prop" in frame.f_code.co_filename for frame, _ in callers):
            return result  # DTensor tries each operation on whole shapes first
        if "alltoall" in str(operation):
            self.trace.exchanged += args[0].nbytes
        cast = operation is torch.ops.aten._to_copy.default and id(args[0].untyped_storage()) in self.weights
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, Tensor)):
            if id(storage) not in self.seen and storage.device.type == "meta":
                self.seen.add(id(storage))
                self.counts[cast] += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), cast, storage.nbytes())
                self.trace.moments.append((self.counts[0], self.counts[1], self.counts[2], self.counts[3]))
        return result

    def free(self, storage: int, kind: int, size: int) -> None:
        self.seen.discard(storage)
        self.counts[kind] -= size


def local(weight: Tensor) -> Tensor:
    return weight._local_tensor if isinstance(weight, DTensor) else weight


def trace(task: Any, net: nn.Module, batch: Any, flags: Flags, layout: Layout) -> list[Trace]:
    """A trace for each pipeline stage. Under tensor or context parallel, call pose_as_rank_0_of() first."""
    mesh = DeviceMesh("cpu", layout.groups("tensor")[0]) if layout.tensor > 1 else None
    traces, x = [], None
    # torch would log the traceback of an operation that fails, which we report ourselves.
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        for index in range(layout.pipeline):
            copied = fake_copy(net, fake)
            model = TaskModule(
                task, copied, flags.seed, flags.precision, False, flags.activation_checkpointing
            )
            stage = pipeline.Stage(model, index, layout.pipeline) if layout.pipeline > 1 else None
            if layout.context > 1:
                context.parallelize(copied, layout)
            with fake:
                model.cast_frozen()
                if mesh:
                    tensor.parallelize(copied, tensor.resolve(copied, task.tensor_plan(copied)), mesh)
                with Watching(made := Trace(), copied, separate_blocks(copied, model.blocks)) as watching:
                    output = stage.compute(x, batch) if stage else model(batch)
                    made.kept, made.sent = watching.counts[0], output.nbytes * bool(output.dim())
                    output.backward(torch.ones_like(output))
                x = output.detach().requires_grad_()
            traces.append(made)
    return traces


def fused_attention() -> contextlib.AbstractContextManager[object]:
    """With dropout, the CPU's attention keeps the whole matrix of scores. A GPU's fused kernels never do."""
    attend: Any = F.scaled_dot_product_attention

    def without_dropout(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:  # the fifth is dropout_p
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **kwargs | {"dropout_p": 0.0})

    return mock.patch.object(F, "scaled_dot_product_attention", without_dropout)


def fake_copy(net: nn.Module, fake: FakeTensorMode) -> nn.Module:
    with fake:
        blanks: dict[int, Any] = {
            id(buffer): torch.empty(buffer.shape, dtype=buffer.dtype) for buffer in net.buffers()
        }
        blanks |= {
            id(w): nn.Parameter(torch.empty(w.shape, dtype=w.dtype), w.requires_grad)
            for w in net.parameters()
        }
    return copy.deepcopy(net, blanks)


def pose_as_rank_0_of(world_size: int) -> None:
    """Make this process rank 0 of a fake process group, which sends nothing. This cannot be undone."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook
    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    sys.excepthook = hook  # init_process_group() has replaced the hook with its own
