"""The strategies as vanilla.py of release 0.1.0 calls them."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from multinode.compat.setup import Job, Model
from multinode.recipe import libraries
from multinode.strategies import ddp, fsdp
from multinode.strategies.engine import need_elementwise


class Base:
    module: nn.Module
    grad_norm: Tensor

    def __init__(self, model: Model, job: Job) -> None:
        flags, self.module, self.engine, self.in_buckets = model.flags, model, None, False
        if flags.strategy == "ddp":
            model.materialize(job.device)
            if job.world_size > 1:
                unused, self.in_buckets = model.task.unused_parameters, not model.task.unused_parameters
                self.module = DistributedDataParallel(
                    model, find_unused_parameters=unused, **ddp.options(model)
                )
            self.optimizer: torch.optim.Optimizer = model.make_optimizer()
        elif flags.strategy == "fsdp":
            fsdp.shard(job, model.materialize_blocks(job.device), model.run.layout, model.dtype)
            self.optimizer = need_elementwise(model.make_optimizer(), "fsdp")
        else:
            self.engine = libraries.engine(flags, job, model, model.make_optimizer)
            self.module, self.optimizer = self.engine.module, self.engine.optimizer
        self.state = self.engine.state if self.engine else {"model": model, "optimizer": self.optimizer}
        self.max_norm, self.scaler = 0.0, model.run.scaler

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        if self.engine:
            return self.engine.sync(last)
        if isinstance(self.module, FSDPModule):
            self.module.set_requires_all_reduce(last)
        wait = isinstance(self.module, DistributedDataParallel) and not last
        return self.module.no_sync() if wait else nullcontext()  # type: ignore[operator]

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss) if self.engine else loss.backward()

    def clip_gradients(self, max_norm: float) -> None:
        self.max_norm = max_norm
        if not self.engine:
            norm = nn.utils.get_total_norm([p.grad for p in self.module.parameters() if p.grad is not None])
            self.grad_norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
            nn.utils.clip_grads_with_norm_(self.module.parameters(), max_norm or math.inf, self.grad_norm)

    def step(self) -> None:
        if self.engine:
            self.grad_norm = self.engine.step(self.max_norm, self.scaler)
        else:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=not self.in_buckets)
