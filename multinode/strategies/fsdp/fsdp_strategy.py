"""FSDP in Lightning. ModelParallelStrategy is its name for fully_shard(); FSDPStrategy is the older FSDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule

from multinode.cluster.job import Job
from multinode.lightning.strategy import JobStrategy
from multinode.strategies import fsdp, splitting
from multinode.strategies.engine import need_elementwise
from multinode.strategies.layout import Layout
from multinode.tasks import Task
from multinode.tasks.weights import separate_blocks


class Strategy(JobStrategy, ModelParallelStrategy):
    shards_weights = True

    def __init__(
        self,
        job: Job,
        hybrid_shard: bool = False,
        reshard_every: str = "block",
        reduce_dtype: torch.dtype = torch.float32,
        layout: Layout | None = None,
        **options: Any,
    ) -> None:
        # Under "auto", the ranks of a node would be taken for tensor parallelism, and share no gradients.
        sizes: dict[str, Any] = {"data_parallel_size": job.world_size, "tensor_parallel_size": 1}
        # ModelCheckpoint then writes one file, which load_from_checkpoint() reads.
        super().__init__(job, **sizes, save_distributed_checkpoint=False, **options)
        self.layout = layout or Layout(
            tuple(map(tuple, job.nodes)), sharding="node" if hybrid_shard else "all"
        )
        self.reduce_dtype, self.keep_whole = reduce_dtype, reshard_every == "step"

    def materialize(self, model: Any) -> None:
        if self.sharded():  # Lightning asks again for validate() and test()
            return
        mesh = fsdp.make_mesh(self.job, self.layout)
        blocks = splitting.blocks(model, self.layout, mesh, self.job.device)
        fsdp.shard(blocks, mesh[self.layout.fsdp_axes], model.dtype, self.reduce_dtype, self.keep_whole)

    def setup(self, trainer: L.Trainer) -> None:
        module = trainer.lightning_module
        if not self.sharded():  # the module has not sharded itself in configure_model()
            self.copy_weights_from_rank_0()
            blocks = [*separate_blocks(module, Task().blocks(module)), module]
            mesh = fsdp.make_mesh(self.job, self.layout)
            fsdp.shard(blocks, mesh[self.layout.fsdp_axes], None, self.reduce_dtype, self.keep_whole)
            for step in ("training_step", "validation_step", "test_step", "predict_step"):
                if getattr(type(module), step) is not getattr(L.LightningModule, step):
                    fsdp.register_step(module, step)  # these do not go through forward()
            if type(module).configure_model is L.LightningModule.configure_model:
                module.configure_model = lambda: None  # type: ignore[method-assign]  # Lightning insists on one
        for part in self.sharded():  # an optimizer must be given the shards, also after a validation
            part.reshard()
        super().setup(trainer)

    def sharded(self) -> list[FSDPModule]:
        assert self.lightning_module
        return [part for part in self.lightning_module.modules() if isinstance(part, FSDPModule)]

    def setup_optimizers(self, trainer: L.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            need_elementwise(optimizer, "fsdp")

    @contextmanager
    def block_backward_sync(self) -> Iterator[Any]:
        self.exchange_gradients(False)
        yield
        self.exchange_gradients(True)

    def exchange_gradients(self, last: bool) -> None:
        """Defer the all-reduce to a step's last batch, and with keep_whole the reduce-scatter too."""
        for part in self.sharded():
            if self.keep_whole:
                part.set_requires_gradient_sync(last, recurse=False)
                part.set_reshard_after_backward(last, recurse=False)
            else:
                part.set_requires_all_reduce(last, recurse=False)
