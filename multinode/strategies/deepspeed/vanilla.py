"""DeepSpeed in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext

import deepspeed
from torch import Tensor

from multinode.cluster.job import Job
from multinode.strategies.deepspeed import zero
from multinode.strategies.vanilla import Base, need_elementwise
from multinode.tasks.model import Model


class Strategy(Base):
    def __init__(self, model: Model, job: Job) -> None:
        config = zero.join(job, model.flags)
        zero.build(model, job, config)
        self.optimizer = need_elementwise(model.make_optimizer(), "deepspeed")
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)
        self.module = self.engine
        self.state = zero.ZeroState(model, self.engine)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        self.engine.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss, scale_wrt_gas=False)  # the loop has divided by the number of batches

    def clip_gradients(self, max_norm: float) -> None:
        """DeepSpeed clips inside its step, to the gradient_clipping of its configuration."""

    def step(self) -> None:
        self.engine.step()
        self.grad_norm = zero.grad_norm(self.engine)
