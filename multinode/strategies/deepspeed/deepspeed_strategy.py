"""DeepSpeed in Lightning."""

import json
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import SimpleNamespace
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from multinode.checkpoint.state import State
from multinode.cluster.job import Job, parts_of
from multinode.errors import InputError
from multinode.lightning.strategy import JobStrategy
from multinode.strategies.deepspeed import preset_file, zero
from multinode.strategies.engine import need_elementwise


class Precision(DeepSpeedPrecision):
    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning has divided by the number of batches. If DeepSpeed did too, clipping would be wrong.
        model.trainer.model.backward(tensor, scale_wrt_gas=False)

    def convert_module(self, module: Any) -> Any:
        return module  # Lightning would cast a frozen bf16 base to fp32

    def convert_input(self, data: Any) -> Any:
        return data  # autocast decides, and leaves targets and positions as they are


class Strategy(JobStrategy, DeepSpeedStrategy):
    def __init__(
        self,
        job: Job,
        preset: str = "deepspeed",
        config: dict[str, Any] | None = None,
        hybrid_shard: bool = False,
        source: object = "config",
        **options: Any,
    ) -> None:
        parts_of(job).group.open()  # DeepSpeed needs the process group
        self.settings = zero.join(
            job, config or json.loads(preset_file(preset).read_text()), hybrid_shard, source
        )
        super().__init__(job, config=self.settings, **options)
        self.engine: Any = None
        self.shards_weights = self.settings[zero.ZERO]["stage"] == 3

    def setup_environment(self) -> None:
        self.refuse_callbacks()
        DDPStrategy.setup_environment(self)  # skips DeepSpeedStrategy's version, which refuses CPUs
        precision = self.precision_plugin.precision
        if precision not in ("32-true", "bf16-mixed"):
            raise InputError(f"precision={precision} would keep no fp32 weights: use bf16-mixed or 32-true")
        self.precision_plugin = Precision(precision)

    def setup_distributed(self) -> None:
        self.set_world_ranks()  # zero.join() has done the rest

    @property
    def root_device(self) -> torch.device:
        return torch.device(self.job.device.type, self.job.device.index or 0)  # DeepSpeed needs an index

    def model_sharded_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # materialize() shards, block by block

    def materialize(self, model: Any) -> None:
        zero.materialize(model, self.job.device, self.settings)

    def _format_config(self) -> None:
        # The parent also sets the precision here, which would cast the weights.
        self._format_batch_size_and_grad_accum_config()

    def setup(self, trainer: L.Trainer) -> None:
        if self.engine and trainer.state.fn != "fit":  # a second engine would shard the shards again
            self.model = self.engine
            return
        if self.precision_plugin.precision == "bf16-mixed":
            # DeepSpeed switches off an autocast that is outside its engine, so this one is entered inside.
            module, stack = trainer.lightning_module, ExitStack()
            autocast = torch.autocast(self.job.device.type, torch.bfloat16)
            module.register_forward_pre_hook(lambda *_: (stack.enter_context(autocast), None)[1])
            module.register_forward_hook(lambda *_: stack.close(), always_call=True)
        super().setup(trainer)
        self.engine = self.model
        # Stage 3's hooks would rebuild each list and tuple in the batch, so we hide the batch in an object.
        module = trainer.lightning_module
        module.register_forward_pre_hook(lambda _, args: SimpleNamespace(args=args), prepend=True)
        module.register_forward_pre_hook(lambda _, packed: packed[0].args)

    def _init_optimizers(self) -> Any:
        optimizer, scheduler = super()._init_optimizers()
        return need_elementwise(optimizer, "deepspeed"), scheduler

    @property
    def handles_gradient_accumulation(self) -> bool:
        return False  # DeepSpeed would count batches across epochs, and not step at an epoch's last batch

    def block_backward_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # on_train_batch_start() tells the engine when to exchange gradients

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self.lightning_module
        last = not self.lightning_module.trainer.fit_loop._should_accumulate()
        self.engine.set_gradient_accumulation_boundary(last)

    def clip_gradients(self, max_norm: float) -> None:
        zero.before_step(self.engine, max_norm, self.scaler)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        self.grad_norm = zero.after_step(self.engine, self.scaler)
        return result

    def state(self) -> State:
        return self.complete_state(zero.state(self.engine))
