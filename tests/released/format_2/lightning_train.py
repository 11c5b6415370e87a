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
    launch = recipe.start(check=recipe.refuse_pipeline)

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from multinode import Job, Task
from multinode.data import Batch
from multinode.lightning import placement, quiet
from multinode.recipe import libraries
from multinode.recipe.flags import Flags
from multinode.recipe.lightning import LogMetrics, SaveRun, TaskData
from multinode.recipe.run import Run
from multinode.recipe.schedule import Schedule
from multinode.tasks.datasets import load_datasets
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import build_model, own_optimizer, parameter_groups


def main(launch: recipe.Launch) -> None:
    job = launch.connect()  # picks this rank's GPU and network interface

    flags, task = launch.flags, launch.task  # the task says what to train
    train_set, val_set = load_datasets(task, job, flags.seed)
    net = build_model(task, flags.seed, flags.dry_run)  # on the meta device, if the task has initialize()
    run = Run(launch, job, net, train_set, val_set)  # resolves "auto", and prints the plan
    if run.has_work:
        train(run, job, Module(flags, task, net), TaskData(run))
    job.finish()  # waits for the last save, and requeues the job if Slurm has warned of the time limit


def train(run: Run, job: Job, module: "Module", data: TaskData) -> None:
    quiet()  # hides Lightning's banners, which repeat the printed plan
    flags, autosave = run.flags, SaveRun(run)
    trainer = L.Trainer(
        **placement(job),
        accelerator=job.device.type,
        strategy=libraries.lightning_strategy(run),
        callbacks=[LogMetrics(run), autosave],  # add EarlyStopping, ModelCheckpoint and so on here
        logger=False,  # or any of Lightning's; LogMetrics writes metrics.jsonl and W&B in any case
        default_root_dir=run.path / "lightning",
        max_epochs=1,  # our loader yields the whole run as one epoch
        accumulate_grad_batches=run.accumulation,
        val_check_interval=(flags.eval_every or run.length) * run.accumulation,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=-1 if run.validate_first else 0,  # a pretrained model's score before training
        use_distributed_sampler=False,  # each rank's loader has its own share already
        inference_mode=False,  # weights that were all-gathered in inference mode cannot be trained
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, datamodule=data, ckpt_path=autosave.latest())


class Module(L.LightningModule):
    wrapped_child = "model"  # checkpoints have the names of the task's own model, as vanilla.py's do
    trainer: Any  # its strategy is one of multinode/strategies/<name>/lightning.py

    def __init__(self, flags: Flags, task: Task, net: nn.Module) -> None:
        super().__init__()
        self.flags, self.task = flags, task
        # Called with a batch, it returns the loss.
        options = flags.precision, flags.compile, flags.activation_checkpointing
        self.model = TaskModule(task, net, flags.seed, *options)

    def configure_model(self) -> None:
        self.trainer.strategy.materialize(self.model)  # makes the weights, and shards them block by block

    def configure_optimizers(self) -> Any:
        flags, betas = self.flags, (self.flags.beta1, self.flags.beta2)
        groups = parameter_groups(self.task, self.model.net, flags.lr, flags.weight_decay)
        own = own_optimizer(self.task, groups, flags.lr)
        optimizer = own or torch.optim.AdamW(groups, flags.lr, betas, flags.eps, fused=True)
        return [optimizer], [{"scheduler": Schedule(optimizer, flags, self.task), "interval": "step"}]

    def training_step(self, batch: Batch) -> Tensor:
        return self.model(batch.data) * batch.weight  # so that every token counts the same

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.trainer.strategy.clip_gradients(self.flags.grad_clip)  # gradient_clip_val would hide the norm

    def validation_step(self, batch: Batch) -> None:
        values = self.model(batch.data, validate=True)
        self.trainer.datamodule.validation.add(values, batch.weight)  # padding has weight 0

    def on_validation_epoch_end(self) -> None:
        self.log_dict(self.trainer.datamodule.validation.result())  # val_loss and so on, for callbacks too


if __name__ == "__main__":
    main(launch)
