"""DeepSpeed in Lightning."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from multinode.cluster.job import Job
from multinode.run.state import State
from multinode.strategies.deepspeed import zero
from multinode.strategies.lightning import Base
from multinode.strategies.vanilla import need_elementwise
from multinode.tasks.model import Model


class Precision(DeepSpeedPrecision):
    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided by the number of batches. If DeepSpeed did too, clipping would be wrong.
        model.trainer.model.backward(tensor, scale_wrt_gas=False)

    def convert_input(self, data: Any) -> Any:
        return data  # in the types that the task gave it


class Strategy(Base, DeepSpeedStrategy):
    def __init__(self, model: Model, job: Job) -> None:
        self.settings = zero.join(job, model.flags)
        super().__init__(model, job, config=self.settings, precision_plugin=Precision("32-true"))

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # past DeepSpeedStrategy's, which refuses CPUs

    def setup_distributed(self) -> None:
        self.set_world_ranks()  # zero.join() has done the rest

    @property
    def root_device(self) -> torch.device:
        return torch.device(self.job.device.type, self.job.device.index or 0)  # DeepSpeed needs an index

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # build() shards, block by block

    def build(self) -> None:
        zero.build(self.trained, self.job, self.settings)

    def _init_optimizers(self) -> Any:
        optimizer, scheduler = super()._init_optimizers()
        return need_elementwise(optimizer, "deepspeed"), scheduler

    def clip_gradients(self, max_norm: float) -> None:
        """DeepSpeed clips inside its step, to the gradient_clipping of its configuration."""

    @property
    def grad_norm(self) -> torch.Tensor:  # type: ignore[override]
        return zero.grad_norm(self.model)

    def make_state(self) -> State:
        return zero.ZeroState(self.trained, self.model)
