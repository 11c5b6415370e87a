"""Refuse a loss that leaves out a parameter.

Some strategies hang on a parameter with no gradient, and others still apply weight decay to it.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from multinode.errors import InputError
from multinode.tasks import Task
from multinode.tasks.loading import where


class UnusedCheck:
    """Walks the first pass's graph. In later passes, it only asks autograd for the parameters found there."""

    def __init__(self, task: Task, net: nn.Module) -> None:
        self.task, self.net = task, net
        self.trained = sum(weight.requires_grad for weight in net.parameters())
        self.found: list[Any] = []  # the nodes of the graph that take the parameters' gradients
        self.latest: Any = None  # the loss's node, until its backward pass begins

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"found": [], "latest": None}  # deepcopy() cannot copy the nodes of a graph

    def __call__(self, loss: Tensor) -> None:
        if self.found and loss.requires_grad:
            self.latest = loss.grad_fn
            loss.register_hook(self.before_backward)
        else:
            self.walk(loss.grad_fn)

    def before_backward(self, gradient: Tensor) -> None:
        """Check before any gradient is sent, so that a missing one gives an error and not a hang."""
        root, self.latest = self.latest, None
        # This call is private. The public register_multi_grad_hook() would need a hook on each parameter.
        with contextlib.suppress(RuntimeError):  # the call fails under torch.autograd.grad()
            if root and not all(map(torch._C._will_engine_execute_node, self.found)):
                self.walk(root)

    def walk(self, root: Any) -> None:
        nodes, waiting = set(), [root]
        while waiting:
            if (node := waiting.pop()) and node not in nodes:
                nodes.add(node)
                waiting += [before for before, _ in node.next_functions]
        self.found = [node for node in nodes if isinstance(getattr(node, "variable", None), nn.Parameter)]
        missing = self.trained - len(self.found)
        # Reentrant activation checkpointing hides its parameters from the graph, so we cannot tell then.
        if missing > 0 and not any("Checkpoint" in node.name() for node in nodes):
            used = {node.variable for node in self.found}
            unused = [name for name, w in self.net.named_parameters() if w.requires_grad and w not in used]
            # FSDP has swapped the parameters for their shards by now, so under FSDP we cannot name them.
            known = f" ({', '.join(unused[:4])})" if len(unused) == missing else ""
            raise InputError(
                f"{where(self.task.loss)}: the loss does not depend on {missing} of the parameters{known}. "
                "Freeze them, or set unused_parameters = True in the task."
            )
