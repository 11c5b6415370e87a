"""A task's model and loss as one module, which is what the strategies wrap."""

import contextlib
import ctypes
import math
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from multinode.errors import InputError
from multinode.tasks import Task, adapters, batchnorm, hooks, weights
from multinode.tasks.blocks import are_alike
from multinode.tasks.loading import blame, where
from multinode.tasks.unused import UnusedCheck

PREDICTIONS = "predictions of ExactMetrics"  # a key among a validation batch's values
# The names that a line of metrics has already.
TAKEN = {"step", "loss", "grad_norm", "lr", "samples", "tokens", "skipped", "loss_scale"}


class TaskModule(nn.Module):
    """Called with a batch, it returns the loss. The task's own model is `.net`."""

    wrapped_child = "net"  # checkpoints use the parameter names of the task's own model
    keeps_names = True  # the names stay as net.state_dict() gives them, even with a wrapper inside it

    def __init__(
        self,
        task: Task,
        net: nn.Module,
        seed: int,
        precision: str = "fp32",
        compile: bool = False,
        activation_checkpointing: int = 0,
        compile_whole: bool = False,
    ) -> None:
        super().__init__()
        self.logged_passes = deque[dict[str, Any]](maxlen=4096)  # multinode.log()'s values for each pass
        self.task, self.net, self.seed, self.precision = task, net, seed, precision
        self.device_type: str | None = None  # set once the model has its weights
        self.base_checksum = 0  # the frozen weights' checksum, set at the same time
        with blame(type(task)):
            self.blocks = list(task.blocks(net))
        self.refuse_unused = UnusedCheck(task, net)
        # With several ranks we check every pass, since a parameter that is first left out after hours of
        # training would still hang the job.
        self.passes_to_check = math.inf if dist.is_initialized() and dist.get_world_size() > 1 else 4
        if activation_checkpointing and not self.blocks:
            raise InputError("--activation_checkpointing found no blocks: give the task a blocks() method")
        if activation_checkpointing:
            for block in self.blocks[::activation_checkpointing]:
                batchnorm.update_once(block)
                # We replace forward() in place, since a wrapper module would rename the parameters.
                block.forward = recomputed(block.forward)
        # Equal blocks share one compiled graph, and FSDP's communication runs between them. Without
        # disable(), compiling the loss would trace through all of them again. Blocks of many shapes, as in a
        # ResNet, would need too many graphs, but a model that may be split must be compiled by block.
        by_block = are_alike(self.blocks) or isinstance(task, hooks.TensorParallel | hooks.PipelineParallel)
        if compile and not compile_whole and by_block and len(self.blocks) > 1:
            for block in self.blocks:
                block.forward = compiled_in_training(block, block.forward)
        self.training_loss = torch.compile(task.loss) if compile else task.loss

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype that autocast computes in, or None under fp32."""
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.precision)

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        return (
            torch.autocast(self.device_type or "cpu", self.dtype) if self.dtype else contextlib.nullcontext()
        )

    def __call__(self, batch: Any, validate: bool = False) -> Any:
        # FSDP on a GPU, and ZeRO-3, rebuild each dictionary, list and tuple among a module's inputs. A batch
        # of a user's class would lose its attributes, so we hide it in an object that they leave alone.
        return super().__call__(SimpleNamespace(batch=batch), validate)

    def forward(self, inputs: SimpleNamespace, validate: bool) -> Any:
        batch = inputs.batch
        # Autocast is in here because DeepSpeed switches off one that is outside, and trains in fp32.
        with self.autocast():
            loss = self.checked((self.task.loss if validate else self.training_loss)(self.net, batch))
            if validate:
                return {"loss": loss, **self.more_metrics(batch)}
        if self.passes_to_check and not self.task.unused_parameters:
            self.passes_to_check -= 1
            self.refuse_unused(loss)
        return loss

    def checked(self, loss: Any) -> Tensor:
        if not isinstance(loss, Tensor) or loss.dim():
            raise InputError(f"{where(self.task.loss)}: loss() must return one number as a tensor")
        if self.training:
            self.logged_passes.append(
                {name: plain(value, detach=True) for name, value in hooks.logged.items()}
            )
        hooks.logged.clear()
        return plain(loss).float()

    def take_logged(self, weights: list[float]) -> dict[str, Any]:
        """What the task has given to multinode.log() in the last passes, weighted as their losses are."""
        passes, means = list(self.logged_passes)[-len(weights) :], dict[str, Any]()
        self.logged_passes.clear()
        for values, weight in zip(passes, weights, strict=False):
            for name, value in values.items():
                if name in TAKEN or name.startswith("val_"):
                    raise InputError(f"multinode.log() needs another name than '{name}', which is taken")
                means[name] = means.get(name, 0) + value * (weight / len(weights))
        return means

    def more_metrics(self, batch: Any) -> dict[str, Any]:
        values = {name: plain(value) for name, value in self.task.metrics(self.net, batch).items()}
        if several := [name for name, value in values.items() if torch.as_tensor(value).numel() != 1]:
            raise InputError(
                f"{where(self.task.metrics)}: metrics() must return one mean for each name, "
                f"and '{several[0]}' has "
                "several numbers. For counts, F1 and the like, inherit from multinode.ExactMetrics."
            )
        if isinstance(self.task, hooks.ExactMetrics):
            values[PREDICTIONS] = tuple(map(plain, self.task.predictions(self.net, batch)))
        return values

    def cast_frozen(self) -> None:
        adapters.cast_frozen(self.net, self.dtype if self.precision == "bf16" else None)

    def materialize(self, device: torch.device) -> None:
        """Put the whole model's initial weights on the device."""
        for _ in self.materialize_blocks(device):
            pass
        self.to(device)

    def materialize_blocks(self, device: torch.device) -> Iterator[nn.Module]:
        """Yield each block with its initial weights, and finally this whole module.

        Shard each block before asking for the next, so that no rank holds the whole model.
        """
        if self.device_type:  # Lightning asks again for validate() and test()
            return
        self.device_type = device.type
        self.cast_frozen()
        checksums: dict[Tensor, int] = {}
        waiting = {module: name for name, module in self.net.named_modules()}
        for part in [*weights.separate_blocks(self.net, self.blocks), self]:
            # Lightning calls this with the GPU as the default device, whose generator gives other numbers.
            with torch.device("cpu"):
                for module in part.modules():
                    if module in waiting:
                        weights.fill(self.task, self.seed, waiting.pop(module), module)
                        own = module.parameters(recurse=False)
                        checksums |= {w: adapters.checksum(w) for w in own if not w.requires_grad}
            yield part
            return_freed_memory()
        self.base_checksum = sum(checksums.values())
        for module in self.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        if self.training_loss != self.task.loss and any(map(is_tensor_parallel, self.parameters())):
            # torch.compile fails on a split embedding and on the loss of sharded logits, so those stay eager.
            self.training_loss = self.task.loss


def return_freed_memory() -> None:
    """glibc would keep the memory of whole weights that have been sharded, and so hold most of the model."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def is_tensor_parallel(weight: Tensor) -> bool:
    return isinstance(weight, DTensor) and "tensor" in (weight.device_mesh.mesh_dim_names or ())


def recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Under FSDP, torch.compile would skip a functools.partial(checkpoint, forward) and all that it calls.
    def run(*args: Any, **kwargs: Any) -> Any:
        count, names = len(args), list(kwargs)

        def call(*values: Any) -> Any:
            return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

        # checkpoint() looks for the GPU only among positional arguments. If it finds none, the second
        # pass draws other dropout masks than the first, and the gradients are wrong.
        return checkpoint(call, *args, *kwargs.values(), use_reentrant=False)

    return run


def compiled_in_training(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    # Only training uses the compiled version. A validation would compile the block again, and once more for
    # its smaller last batch.
    compiled = torch.compile(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        # A split embedding returns the result of an all-reduce that may still be running. torch.compile
        # silently drops the gradient of such an input, and a copy of it is a plain tensor.
        args, kwargs = tree_map_only(AsyncCollectiveTensor, torch.clone, (args, kwargs))
        return (compiled if block.training else forward)(*args, **kwargs)

    return torch.compiler.disable(run)


def plain(value: Any, detach: bool = False) -> Any:
    """Turn a DTensor into a plain tensor. Under tensor parallel, sharded logits give DTensor results."""
    value = value.full_tensor() if isinstance(value, DTensor) else value
    return value.detach() if detach and isinstance(value, Tensor) else value
