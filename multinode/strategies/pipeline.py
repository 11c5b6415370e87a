"""Pipeline parallel: each stage holds some consecutive layers, and a step's batches flow through them.

Under the 1F1B schedule a stage alternates one forward and one backward pass, so it keeps the activations of
at most as many batches as there are stages. It idles for (stages - 1) / (batches + stages - 1) of a step.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from multinode.checkpoint.state import Weights
from multinode.cluster.job import Job, parts_of
from multinode.data import Batch
from multinode.errors import InputError
from multinode.optim.norm import total_norm
from multinode.optim.scaler import Scaler
from multinode.strategies.layout import Layout


def divide(modules: list[nn.Module], blocks: list[nn.Module], stages: int) -> list[list[nn.Module]]:
    """Give each stage equally many blocks. Extra ones go to the first stages, since the last has the loss."""
    places = [place for place, module in enumerate(modules) if module in blocks]
    starts = [0, *(share[0] for share in np.array_split(places, stages)[1:]), len(modules)]
    return [modules[start:end] for start, end in itertools.pairwise(starts)]


def forward_backward(job: Job, engine: Any, batches: list[Batch], scaler: Scaler) -> Tensor:
    """Takes the place of vanilla.py's accumulate(), since the schedule runs the passes."""
    return engine.module.forward_backward(batches, scaler)


class Stage(nn.Module):
    """This rank's part of a TaskModule. Its parameters keep the names that they have in the whole model."""

    wrapped_child = "model"

    def __init__(self, model: Any, index: int, stages: int) -> None:
        super().__init__()
        self.model, self.index, self.stages, net = model, index, stages, model.net
        divided = divide(model.task.pipeline_modules(net), model.blocks, stages)
        held = [{weight for module in modules for weight in module.parameters()} for modules in divided]
        self.own_modules = divided[index]
        # A tied weight, such as the embeddings, has a copy on each stage that uses it.
        users = {
            name: [n for n in range(stages) if weight in held[n]] for name, weight in net.named_parameters()
        }
        self.tied = {
            name: on for name, on in users.items() if len(on) > 1 and net.get_parameter(name).requires_grad
        }
        whole = Weights(model)
        self.whole_model = whole.shapes(), whole.tied  # for checkpoints
        for module in net.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight not in held[index]:
                    setattr(module, name, None)
        self.shape: torch.Size | None = None

    @property
    def dtype(self) -> torch.dtype | None:
        return self.model.dtype

    def materialize_blocks(self, device: torch.device) -> Iterator[nn.Module]:
        return (self if block is self.model else block for block in self.model.materialize_blocks(device))

    def connect(self, job: Job, layout: Layout, batches: int) -> None:
        """Join the other stages. All ranks call this together, once the stage is sharded."""
        # This import takes up to a second, which a job without a pipeline should not pay.
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        self.job, pipelines = job, layout.groups("pipeline")
        self.on_cpus = parts_of(job).group.open()  # a group for small messages
        self.group = dist.new_subgroups_by_enumeration(pipelines)[0]
        self.ranks = dist.get_process_group_ranks(self.group)
        self.tied_groups = {
            name: dist.new_subgroups_by_enumeration([[ranks[n] for n in users] for ranks in pipelines])[0]
            for name, users in self.tied.items()
        }
        stage: Any = PipelineStage(self, self.index, self.stages, job.device, group=self.group)
        stage.forward_one_chunk = functools.partial(self.forward_batch, stage.forward_one_chunk)
        self.schedule = Schedule1F1B(stage, batches, loss_fn=lambda loss, _: loss, scale_grads=False)

    def forward_backward(self, batches: list[Batch], scaler: Scaler) -> Tensor:
        """Accumulate one step's gradients. Every stage returns the loss."""
        self.job.mark("pipeline")  # once for the step, since the stages are at different batches
        self.batches, self.scaler, self.number = batches, scaler, 0
        self.losses: dict[int, Tensor] = {}
        # Each stage has the batches already. The schedule only counts them by this tensor.
        counter = torch.zeros(len(batches), device=self.job.device)
        inputs = [counter] if self.index == 0 else []
        self.schedule.step(*inputs, target=counter, return_outputs=False)
        for name, group in self.tied_groups.items():
            if self.index in self.tied[name]:
                gradient = self.model.net.get_parameter(name).grad
                dist.all_reduce(gradient.to_local(), group=group)
        loss = sum(self.losses.values(), counter[0].clone())
        dist.all_reduce(loss, group=self.group)
        return loss

    def forward_batch(self, forward_one_chunk: Callable[..., Any], number: int, *args: Any, **kw: Any) -> Any:
        self.number = number  # passed as a tensor, the number could not be read without waiting for the GPU
        try:
            return forward_one_chunk(number, *args, **kw)
        except RuntimeError as error:  # torch wraps the model's error, which would hide its kind and its line
            raise error.__cause__ or error from None

    def __call__(self, x: Any, validate: bool = False) -> Any:
        # FSDP would rebuild the batch's containers, so the batch is hidden in an object, as in TaskModule.
        return super().__call__(SimpleNamespace(batch=x) if validate else x, validate)

    def forward(self, x: Any, validate: bool = False) -> Any:
        if validate:
            return self.validate(x.batch)
        batch = self.batches[self.number]
        output = self.compute(x, batch.data)
        if self.index == self.stages - 1:
            loss = output * (batch.weight / len(self.batches))
            self.losses[self.number] = loss.detach()
            return self.scaler.scale(loss)
        if output.shape != (self.shape or output.shape):  # the next stage has allocated its buffers already
            raise InputError(
                f"--pipeline_parallel needs batches of one shape, and got {output.shape} after {self.shape}"
            )
        self.shape = output.shape
        return output

    def compute(self, x: Any, batch: Any) -> Tensor:
        task = self.model.task
        with self.model.autocast():
            x = task.pipeline_input(batch) if self.index == 0 else x
            for module in self.own_modules:
                x = module(x)
            return self.model.checked(task.pipeline_loss(x, batch)) if self.index == self.stages - 1 else x

    def validate(self, batch: Any) -> dict[str, Tensor]:
        """Validate one batch without the schedule, which cannot take a last batch that is smaller.

        A stage therefore sends the shape of its output to the next stage, before the output itself.
        """
        x, about = None, [None]
        if self.index > 0:
            dist.recv_object_list(about, self.ranks[self.index - 1], self.on_cpus)
            x = torch.empty_like(about[0], device=self.job.device)  # type: ignore[arg-type]
            dist.recv(x, self.ranks[self.index - 1], self.group)
        output = self.compute(x, batch).contiguous()
        if self.index == self.stages - 1:
            return {"loss": output}
        dist.send_object_list([output.to("meta")], self.ranks[self.index + 1], self.on_cpus)
        dist.send(output, self.ranks[self.index + 1], self.group)
        return {}

    def total_norm(self) -> Tensor:
        """The norm of the whole model's gradient, in which a tied weight counts once."""
        own = [
            w
            for name, w in self.model.net.named_parameters()
            if self.tied.get(name, [self.index])[0] == self.index
        ]
        squared = total_norm(own).to(self.job.device).square()
        dist.all_reduce(squared, group=self.group)
        return squared.sqrt()
