"""Data and Run of release 0.1.0."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from multinode.checkpoint import replicas
from multinode.checkpoint.state import State
from multinode.compat.setup import Job, Model
from multinode.data import Batch, StepBatches
from multinode.metrics import Means
from multinode.recipe import Launch
from multinode.recipe import run as today
from multinode.recipe.flags import Flags
from multinode.recipe.schedule import lr_factor
from multinode.tasks import Task
from multinode.tasks.datasets import load_datasets


class Step(NamedTuple):
    number: int
    batches: StepBatches


class Schedule(NamedTuple):
    flags: Flags
    task: Task

    def apply(self, optimizer: Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor(step, self.flags, self.task)


class Data:
    def __init__(self, task: Task, flags: Flags, job: Job) -> None:
        self.flags, self.job = flags, job
        self.train, self.val = load_datasets(task, job, flags.seed)

    def open(self, run: today.Run) -> None:
        self.train_batches, self.val_batches = run.train_batches, run.val_batches
        self.accumulation = run.accumulation
        self.val_passes = self.val_batches.passes(self.flags.eval_samples)

    def validation(self) -> Iterator[Batch]:
        for batch in self.val_batches.each_once(self.flags.eval_samples):
            self.cut_short = self.job.out_of_time()
            if self.cut_short:
                return
            yield batch


class Run:
    def __init__(self, launch: Launch, job: Job, data: Data, model: Model) -> None:
        self.run = model.run = run = today.Run(launch, job, model.net, data.train, data.val)
        self.flags, self.job, self.data, self.model = run.flags, job, data, model
        self.step, self.last_step, self.schedule = run.done, run.last_step, Schedule(run.flags, run.task)
        self.idle, self.baseline_due = not run.has_work, run.validate_first
        self.pause = ExitStack()
        data.open(run)

    def begin(self, state: State) -> None:
        self.state = state = self.run.complete_state(state)
        self.run.checkpoints.restore(state, param_groups=False)
        if self.run.init_from:
            self.run.checkpoints.load_weights(state["model"], self.run.init_from)
        self.metrics = self.run.start_logging(self.step, self.model)

    def steps(self) -> Iterator[Step]:
        loader = self.data.train_batches.after(self.step, self.last_step)
        return (Step(number, next(loader)) for number in self.job.steps(self.step, self.last_step))

    def record(self, step: Step, loss: Tensor, grad_norm: Tensor) -> None:
        self.step, samples = step.number, self.run.global_batch_size
        self.metrics.add(
            self.step,
            loss=loss,
            grad_norm=grad_norm,
            samples=samples,
            tokens=step.batches.tokens,
            **self.run.logged(step.batches),
        )

    @property
    def stopping(self) -> bool:
        return self.job.stopping

    @property
    def log_due(self) -> bool:
        return today.every(self.step, self.flags.log_every) or self.stopping

    @property
    def validation_due(self) -> bool:
        return self.run.validation_due(self.step)

    @property
    def checkpoint_due(self) -> bool:
        return (
            today.every(self.step, self.flags.checkpoint_every) or self.stopping or self.run.checkpoints.due
        )

    def log(self, **more: float) -> None:
        more = {name: value for name, value in more.items() if name not in ("step", "loss", "grad_norm")}
        self.metrics.log(
            self.step, **more | {"lr": self.flags.lr * lr_factor(self.step, self.flags, self.run.task)}
        )

    def start_validation(self) -> Means:
        if self.checkpoint_due:  # those scripts would save afterwards, and a failed validation lose the step
            self.save()
        self.pause.enter_context(self.metrics.paused())
        replicas.copy_buffers_from_rank_0(self.job, self.model)
        return Means(self.model.task.perplexity)

    def end_validation(self, means: Means) -> None:
        if not self.data.cut_short:
            self.metrics.write(self.step, means.compute())
        self.pause.close()
        if self.stopping:
            self.save()

    def save(self) -> None:
        if self.step:
            self.run.checkpoints.save(self.step, self.state)

    def finish(self) -> None:
        self.job.finish()
