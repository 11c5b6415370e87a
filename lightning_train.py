"""Train a model on any number of GPUs and nodes, with Lightning. The job and the flags are vanilla.py's.

python lightning_train.py --devices=2                       two processes on this machine
sbatch lightning.sh --run_name=second                       2 nodes x 4 GPUs
sbatch lightning.sh --run_name=second --resume              go on from the newest checkpoint
python lightning_train.py --task=my_task.py --strategy=fsdp your own model, sharded
python lightning_train.py --help                            every flag
"""

from multinode import recipe

if __name__ == "__main__":
    # Read the flags and check that all ranks are up before importing torch, which can take a minute.
    # The version is that of the package which this script was written for.
    launch = recipe.start(check=recipe.refuse_pipeline, version="0.4", needs=["lightning"])

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from multinode import Job
from multinode.data import Batch
from multinode.lightning import JobStrategy, quiet
from multinode.recipe import libraries
from multinode.recipe.callbacks import LogMetrics, SaveRun, TaskData, trainer_options
from multinode.recipe.muon import make_muon
from multinode.recipe.run import Run
from multinode.recipe.schedule import Schedule
from multinode.recipe.set_up import set_up
from multinode.tasks.datasets import load_datasets
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import build_model, own_optimizer, parameter_groups


def main(launch: recipe.Launch) -> None:
    job = launch.connect()  # picks this rank's GPU and network interface

    flags, task = launch.flags, launch.task  # the task says what to train
    train_set, val_set = load_datasets(task, job, flags.seed)
    net = build_model(task, flags.seed, flags.dry_run)  # on the meta device, if the task has initialize()
    run = set_up(launch, job, net, train_set, val_set)  # resolves "auto", and prints the plan
    if run.origin.has_work:
        train(run, job, net)
    job.finish()  # waits for the last save, and requeues the job if Slurm has warned of the time limit


def train(run: Run, job: Job, net: nn.Module) -> None:
    quiet()  # hides Lightning's banners, which repeat the printed plan
    strategy = libraries.lightning_strategy(run)  # from its folder in multinode/strategies/
    module, data, autosave = Module(run, net, strategy), TaskData(run), SaveRun(run)
    trainer = L.Trainer(
        **trainer_options(run),  # the devices, accumulation and when to validate
        strategy=strategy,
        callbacks=[LogMetrics(run), autosave],  # add EarlyStopping, ModelCheckpoint and so on here
        logger=False,  # or any of Lightning's; LogMetrics writes metrics.jsonl and W&B in any case
        default_root_dir=run.path / "lightning",
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data, ckpt_path=autosave.latest())


class Module(L.LightningModule):
    wrapped_child = "model"  # checkpoints have the names of the task's own model, as vanilla.py's do

    def __init__(self, run: Run, net: nn.Module, strategy: JobStrategy) -> None:
        super().__init__()
        flags = self.flags = run.flags
        self.task, self.validation, self.strategy = run.task, run.validation, strategy
        self.model = TaskModule(  # called with a batch, it returns the loss
            run.task,
            net,
            flags.seed,
            flags.precision,
            compile=flags.compile,
            compile_whole=run.compile_whole,
            activation_checkpointing=flags.activation_checkpointing,
        )

    def configure_model(self) -> None:
        self.strategy.materialize(self.model)  # makes the weights, and shards them block by block

    def configure_optimizers(self) -> Any:
        optimizer = self.make_optimizer()
        return [optimizer], [{"scheduler": Schedule(optimizer, self.flags, self.task), "interval": "step"}]

    def make_optimizer(self) -> torch.optim.Optimizer:
        flags = self.flags
        if flags.optimizer == "muon":
            return make_muon(flags, self.task, self.model.net)
        groups = parameter_groups(self.task, self.model.net, flags.lr, flags.weight_decay)
        own = own_optimizer(self.task, groups, flags.lr)
        return own or torch.optim.AdamW(groups, flags.lr, (flags.beta1, flags.beta2), flags.eps, fused=True)

    def training_step(self, batch: Batch) -> Tensor:
        return self.model(batch.data) * batch.weight  # so that every token counts the same

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.strategy.clip_gradients(self.flags.grad_clip)  # gradient_clip_val would hide the norm

    def validation_step(self, batch: Batch) -> None:
        values = self.model(batch.data, validate=True)
        self.validation.add(values, batch.weight)  # padding has weight 0

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.validation.result())  # val_loss and so on, for callbacks too


if __name__ == "__main__":
    main(launch)
