"""DeepSpeed in plain PyTorch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import deepspeed
from torch import Tensor, nn
from torch.optim import Optimizer

from multinode.optim.scaler import Scaler
from multinode.strategies.deepspeed import zero
from multinode.strategies.engine import need_elementwise


class Engine:
    def __init__(self, model: nn.Module, optimizer: Optimizer, config: dict[str, Any]) -> None:
        self.optimizer = need_elementwise(optimizer, "deepspeed")
        self.module, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.state = zero.state(self.module)

    def sync(self, last: bool) -> AbstractContextManager[object]:
        self.module.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.module.backward(loss, scale_wrt_gas=False)  # the loop has divided by the number of batches

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        zero.before_step(self.module, max_norm, scaler)
        self.module.step()
        return zero.after_step(self.module, scaler)
