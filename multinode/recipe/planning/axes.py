"""Check --tensor_parallel, --pipeline_parallel and --context_parallel against the ranks and the model."""

import itertools
import math
from collections.abc import Callable, Sequence

from torch import nn

from multinode.checkpoint.state import Weights
from multinode.cluster.ranks import are_consecutive, by_node
from multinode.errors import InputError
from multinode.recipe.flags import AXES, Flags, batch
from multinode.recipe.flags.settings import Settings
from multinode.strategies import tensor
from multinode.strategies.layout import Layout
from multinode.tasks import Task, defines
from multinode.tasks.adapters import has_adapters
from multinode.tasks.gpt import GPTTask
from multinode.tasks.hooks import ExactMetrics, GlobalBatch, PipelineParallel, TensorParallel
from multinode.tasks.loading import blame, overridden

# A Problem takes the tensor, pipeline and context parallel sizes, and says why they cannot work, if so.
Problem = Callable[[int, int, int], str | None]


def of(flags: Flags, hosts: Sequence[str]) -> Layout:
    nodes = tuple(map(tuple, by_node(hosts)))
    sharding = "node" if flags.hybrid_shard is True else "all"
    if flags.strategy == "ddp":
        sharding = "none"
    return Layout(nodes, flags.tensor_parallel, flags.pipeline_parallel, flags.context_parallel, sharding)


def fit(settings: Settings, hosts: Sequence[str], problem: Problem) -> Settings:
    """Refuse a layout that cannot work, and name the nearest that can. Then decide the batch sizes."""
    if settings.stored and (found := problem(*(getattr(settings.flags, name) for name in AXES))):
        for name in AXES:
            if name not in settings.given and getattr(settings.flags, name) > 1:
                settings = settings.with_flags(**{name: 1})
                settings = settings.with_notes(f"The run's --{name} is dropped, since {found}.")
    flags = settings.flags
    asked = [getattr(flags, name) for name in AXES]
    if found := problem(*asked):
        sizes = [size for size in range(1, len(hosts) + 1) if len(hosts) % size == 0]
        working = [
            one
            for one in itertools.product(*(sizes if size > 1 else [1] for size in asked))
            if not problem(*one)
        ]
        nearest = min(
            working, key=lambda one: sum(abs(math.log(a / b)) for a, b in zip(one, asked, strict=True))
        )
        words = " ".join(
            f"--{name}={size}" for name, size, was in zip(AXES, nearest, asked, strict=True) if was > 1
        )
        raise InputError(f"{found}. The nearest layout that works on these {len(hosts)} ranks is {words}.")
    return batch.fit(settings, len(hosts) // math.prod(asked), flags.pipeline_parallel)


def limits(flags: Flags, task: Task, net: nn.Module, hosts: Sequence[str]) -> Problem:
    divisors = tensor_divisors(task, net) if flags.tensor_parallel > 1 else {}
    blocks = pipeline_blocks(task, net) if flags.pipeline_parallel > 1 else 1
    heads, length = context_sizes(task) if flags.context_parallel > 1 else (0, 0)
    nodes = of(flags, hosts).nodes
    with blame(type(task)):
        nothing_to_compile = flags.compile and len(list(task.blocks(net))) < 2

    def problem(tensor: int, pipeline: int, context: int) -> str | None:
        model_ranks = tensor * pipeline * context
        if len(hosts) % model_ranks:
            return f"one copy of the model takes {model_ranks} ranks, which does not divide {len(hosts)}"
        if uneven := [len(node) for node in nodes if len(node) % tensor]:
            return f"--tensor_parallel={tensor} must stay inside a node, and a node has {uneven[0]} ranks"
        for name, size in divisors.items():
            if size % tensor:
                return f"--tensor_parallel={tensor} does not divide {name}, which is {size}"
        if tensor > 1 and nothing_to_compile:
            return "under --tensor_parallel, --compile needs a model with two or more blocks"
        if pipeline > blocks:
            return f"--pipeline_parallel={pipeline} is more than the model's {blocks} layers"
        if length % context or heads // tensor % context:
            sizes = f"--seq_len={length} and a rank's {heads // tensor} heads"
            return f"--context_parallel={context} must divide {sizes}"
        if model_ranks > 1 and not are_consecutive(hosts):
            return "a split model needs consecutive ranks on each node, as --distribution=block gives"
        return None

    return problem


def tensor_divisors(task: Task, net: nn.Module) -> dict[str, int]:
    if not isinstance(task, TensorParallel):
        raise InputError(
            "--tensor_parallel needs a task that inherits from multinode.TensorParallel. "
            "Or use --strategy=fsdp without it."
        )
    with blame(type(task)):
        return task.tensor_divisors(net) | tensor.split_sizes(net, tensor.resolve(net, task.tensor_plan(net)))


def pipeline_blocks(task: Task, net: nn.Module) -> int:
    if not isinstance(task, PipelineParallel):
        raise InputError(
            "--pipeline_parallel needs a task that inherits from multinode.PipelineParallel. "
            "Or use --strategy=fsdp without it."
        )
    refuse_whole_model_hooks(task, "--pipeline_parallel")
    if overridden(task, "loss", than="pipeline_loss"):
        raise InputError(
            "--pipeline_parallel would ignore this task's loss(). Give it a pipeline_loss() too."
        )
    if has_adapters(net):
        raise InputError("--pipeline_parallel does not support LoRA. Use --strategy=fsdp without it.")
    if buffers := list(Weights(net, keep_names=True).buffers):
        raise InputError(
            f"--pipeline_parallel cannot save a buffer such as {buffers[0]}. Use --strategy=fsdp without it."
        )
    with blame(type(task)):
        modules, blocks = task.pipeline_modules(net), task.blocks(net)
    used = {weight for module in modules for weight in module.parameters()}
    if left_out := [name for name, weight in net.named_parameters() if weight not in used]:
        raise InputError(f"pipeline_modules() leaves out {left_out[0]}")
    return max(1, sum(module in blocks for module in modules))


def context_sizes(task: Task) -> tuple[int, int]:
    """The heads and the length of a sequence."""
    if not isinstance(task, GPTTask) or any(
        overridden(task, name) for name in ("build_model", "loss", "tokens")
    ):
        raise InputError(
            "--context_parallel needs the model and the loss of the gpt task. Try --activation_checkpointing."
        )
    refuse_whole_model_hooks(task, "--context_parallel")
    return vars(task)["heads"], vars(task)["seq_len"]


def refuse_whole_model_hooks(task: Task, flag: str) -> None:
    if defines(task, "metrics") or isinstance(task, ExactMetrics | GlobalBatch):
        raise InputError(
            f"under {flag} no rank runs the whole model on whole samples, as metrics(), "
            "ExactMetrics and GlobalBatch need"
        )
