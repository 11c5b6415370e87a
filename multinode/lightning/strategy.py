"""What our strategies add to Lightning's own: any layout of ranks, and checkpoints in our format.

Here and in each strategy, a method whose name begins with an underscore replaces a private one of Lightning.
test_lightning_names.py fails if Lightning no longer has it.
"""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from multinode.checkpoint import Checkpoints, extras, load, manifest, replicas
from multinode.checkpoint.state import State
from multinode.cluster.job import Job
from multinode.errors import InputError
from multinode.lightning import position, stock
from multinode.optim.clipping import clip
from multinode.optim.scaler import Scaler

WEIGHTS = "the module's weights"  # a placeholder in the trainer's state; the weights are saved as shards


class JobStrategy(ParallelStrategy):
    """A mixin that precedes a Lightning strategy. ModelCheckpoint still writes Lightning's own format."""

    grad_norm: Tensor  # the global gradient norm before clipping, known once the optimizer has stepped
    restore_checkpoint_after_setup = True  # shards are loaded in place, so they must exist
    shards_weights = False

    def __init__(
        self,
        job: Job,
        scaler: Scaler | None = None,
        complete_state: Callable[[State], State] = dict,
        **options: Any,
    ) -> None:
        """`complete_state` may add entries to a checkpoint's state, besides the module and its optimizers."""
        super().__init__(**options)
        self.job = job
        self.saving: Callable[[State], None] | None = None  # set while save() runs
        self.loaded_ours = self.materialized = False
        self.scaler, self.complete_state = scaler or Scaler(job), complete_state

    def __deepcopy__(self, memo: dict[int, Any]) -> "JobStrategy":
        return self  # WeightAveraging copies the LightningModule, which may hold its strategy

    @property
    def root_device(self) -> torch.device:
        return self.job.device

    @property
    def local_rank(self) -> int:
        return self.job.local_rank

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.job.world_size, "rank": self.job.rank}  # nodes may be unequal

    def setup_environment(self) -> None:
        self.refuse_callbacks()
        super().setup_environment()

    def refuse_callbacks(self) -> None:
        assert self.lightning_module
        for callback in self.lightning_module.trainer.callbacks:  # type: ignore[attr-defined]
            name = type(callback).__name__
            if isinstance(callback, BaseFinetuning):
                raise InputError(
                    f"{name} adds parameter groups during training, which our strategies cannot resume. "
                    'Use one of Lightning\'s own, such as strategy="ddp".'
                )
            if self.shards_weights and isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                raise InputError(
                    f"{name} copies the model, which FSDP and ZeRO-3 have sharded. Use ddp, or in "
                    "lightning_train.py pass --ema."
                )

    def materialize(self, model: Any) -> None:
        """Give a TaskModule its weights. Call this from configure_model()."""
        model.materialize(self.job.device)
        self.materialized = True

    def clip_gradients(self, max_norm: float) -> None:
        """Call this from on_before_optimizer_step(). Unlike gradient_clip_val, it records grad_norm."""
        assert self.lightning_module
        self.grad_norm = clip(self.lightning_module, max_norm, self.scaler)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        super().backward(self.scaler.scale(closure_loss), *args, **kwargs)
        return closure_loss

    def copy_weights_from_rank_0(self) -> None:
        """Broadcast rank 0's weights, as DDP does, since each rank may have initialized them differently."""
        assert self.lightning_module
        if not self.materialized and self.job.world_size > 1:
            replicas.broadcast(
                self.job, [*self.lightning_module.parameters(), *self.lightning_module.buffers()]
            )

    def only_optimizer(self) -> Optimizer:
        assert self.lightning_module
        if len(self.optimizers) != 1 or not self.lightning_module.automatic_optimization:
            raise InputError("FairScale and Horovod need one optimizer and automatic optimization. Use ddp.")
        return self.optimizers[0]

    def replace_optimizer(self, wrapped: Optimizer) -> None:
        self.optimizers = [wrapped]
        for config in self.lr_scheduler_configs:
            config.scheduler.optimizer = wrapped
        # The scheduler does not see the wrapper's step(), and would warn that it was never called.
        warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")

    def _configure_launcher(self) -> None:
        """Start no processes, since every rank is running already."""

    def on_train_start(self) -> None:
        # To spread TERM, this private method would broadcast and wait for the GPU before every batch.
        assert self.lightning_module
        self.lightning_module.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    def on_validation_start(self) -> None:
        assert self.lightning_module
        replicas.copy_buffers_from_rank_0(self.job, self.lightning_module)

    def teardown(self) -> None:
        """Skip Lightning's move of the model and the optimizer to the CPU, where they may not fit."""

    def state(self) -> State:
        names = ["optimizer", *(f"optimizer_{number}" for number in range(1, len(self.optimizers)))]
        optimizers = dict(zip(names, self.optimizers, strict=False))
        return self.complete_state({"model": self.lightning_module, **optimizers})

    def save(self, checkpoints: Checkpoints, step: int, more: State) -> None:
        """Save in our format. The Trainer collects its own state, and hands it to save_checkpoint()."""
        assert self.lightning_module
        self.saving = lambda state: checkpoints.save(step, state | more)
        try:
            self.lightning_module.trainer.save_checkpoint(checkpoints.folder.at(step), weights_only=False)
        finally:
            self.saving = None

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module
        if not self.saving:
            return super().lightning_module_state_dict()
        self.live = self.lightning_module.state_dict()  # for the hooks; nothing is copied or gathered
        return dict(self.live)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {} if self.saving else super().optimizer_state(optimizer)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self.saving:
            super().barrier(*args, **kwargs)  # type: ignore[safe-super]

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not self.saving:
            return super().save_checkpoint(checkpoint, *args, **kwargs)
        # A hook may have moved the weights to another key, and put others, such as an average, in their
        # place.
        live = set(map(id, self.live.values()))
        rest = {
            key: WEIGHTS
            if isinstance(value, dict) and value and live >= set(map(id, value.values()))
            else value
            for key, value in checkpoint.items()
            if key not in stock.hyperparameter_keys(checkpoint)  # a resume does not use the hyperparameters
        }
        self.saving(self.state() | {"trainer": rest})

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        assert self.lightning_module
        path, module = Path(checkpoint_path), self.lightning_module
        self.loaded_ours = (path / manifest.NAME).exists()
        if not self.loaded_ours:
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        step, fitting = manifest.read(path)["step"], module.trainer.state.fn == "fit"
        self.job.mark("loading the checkpoint", step, slow=True)
        state = {key: value for key, value in self.state().items() if fitting or key == "model"}
        saved, schedulers = extras.shared(path), [config.scheduler for config in self.lr_scheduler_configs]
        # Most schedulers continue from the optimizer's last rate, so the saved settings are restored. A
        # scheduler that depends only on the step does not need them, which lets a resumed run change its
        # settings.
        settings = "trainer" in saved and not any(getattr(s, "follows_step", False) for s in schedulers)
        load.read_state(state, path, self.job, param_groups=settings)
        checkpoint = saved.get("trainer") or position.plain_checkpoint(step, len(schedulers))
        weights = module.state_dict()
        return {key: weights if isinstance(v, str) and v == WEIGHTS else v for key, v in checkpoint.items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not self.loaded_ours:
            super().load_model_state_dict(checkpoint, strict)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return not self.loaded_ours and super().lightning_restore_optimizer
