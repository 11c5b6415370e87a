"""One job's part of a run: where it starts and ends, what it records, and what it says at the end."""

import math
import shutil
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from multinode.checkpoint import load, manifest
from multinode.checkpoint.state import PerRank, State, Weights
from multinode.cluster import requeue, restarts, roll_call, slurm
from multinode.cluster.job import Job
from multinode.data import Batch, Batches
from multinode.data.stream import Stream
from multinode.errors import InputError
from multinode.metrics import Metrics, Writer
from multinode.metrics.profiler import Profiler
from multinode.metrics.progress import Progress
from multinode.metrics.stragglers import Stragglers
from multinode.metrics.tensorboard import TensorBoard
from multinode.metrics.wandb import Wandb
from multinode.optim.scaler import Scaler
from multinode.recipe import (
    best,
    branching,
    choose,
    compile_cache,
    deepspeed_json,
    layouts,
    plan,
    resuming,
    schedule,
)
from multinode.recipe.divergence import DivergenceCheck, HealthyCheckpoints
from multinode.recipe.ema import Ema
from multinode.recipe.folder import FORMAT, RunFolder
from multinode.recipe.launch import Launch
from multinode.recipe.planner import Planner, count_parameters
from multinode.recipe.validation import Validation
from multinode.strategies.pipeline import Stage
from multinode.tasks import gathering
from multinode.tasks.adapters import has_adapters
from multinode.tasks.datasets import is_stream, size
from multinode.tasks.hooks import GlobalBatch
from multinode.tasks.loading import blame
from multinode.tasks.module import TaskModule, logged_passes

DEV_STEPS = 5
# The names that a line of metrics has already.
TAKEN = {"step", "loss", "grad_norm", "lr", "samples", "tokens", "skipped", "loss_scale"}


class Run:
    def __init__(self, launch: Launch, job: Job, net: nn.Module, train_set: Any, val_set: Any) -> None:
        """Resolve "auto", find where the run stands, and print the plan. A new run writes nothing yet."""
        self.settings, self.flags, self.task, self.job = launch.settings, launch.flags, launch.task, job
        flags, self.samples = launch.flags, [size(train_set), size(val_set)]
        self.net, self.parameters = net, sum(count_parameters(net))
        planner = self.divide_work(launch.hosts, train_set, val_set)
        self.length = schedule.resolve_length(flags, self.samples[0], self.global_batch_size)
        self.reduce_dtype = torch.bfloat16 if flags.reduce_dtype == "bf16" else torch.float32
        self.scaler = Scaler(
            job, flags.precision == "fp16", flags.skip_bad_steps > 0, **deepspeed_json.loss_scaling(flags)
        )
        self.ema = Ema(flags.ema) if flags.ema else None
        self.validation = Validation(self)

        self.path = flags.out_dir / str(flags.run_name)
        self.folder = RunFolder(self.path)
        if flags.dev and not flags.profile and not flags.dry_run and job.rank == 0:
            job.services.callback(shutil.rmtree, self.path)
        self.checkpoints = HealthyCheckpoints(
            job, self.path, keep=flags.keep_checkpoints, minutes=flags.checkpoint_minutes
        )
        self.find_start()
        job.step, job.last, job.last_words = self.done, self.last_step, self.last_words
        job.resume_command = resuming.command(flags, job.watchdog.rendezvous.place.launcher)
        job.say(
            plan.describe(
                launch, job, net, self.samples, self.path, self.layout, self.has_work or flags.dry_run
            )
        )
        if job.rank == 0:
            for line in self.task.describe(net, flags.dry_run):
                job.say(line)
        if flags.dry_run and job.rank == 0:
            job.say(planner.report())
        job.mark("wrapping the model", slow=True)

    def divide_work(self, hosts: list[str], train_set: Any, val_set: Any) -> Planner:
        """Decide the layout, the batches and the strategy."""
        settings, flags = self.settings, self.flags
        layouts.fit(settings, hosts, self.net)
        self.layout = layouts.of(flags, hosts)
        choose.refuse_accumulation(settings, self.layout.data)
        self.global_batch_size = flags.global_batch_size or flags.batch_size * self.layout.data
        if flags.dev:
            flags.eval_samples = 2 * self.global_batch_size
        self.accumulation = self.global_batch_size // (flags.batch_size * self.layout.data)
        self.train_batches, self.val_batches = self.batches(train_set), self.batches(val_set)
        planner = Planner(settings, hosts, self.job, self.net, self.train_batches.example)
        planner.resolve_auto_flags()
        self.layout = layouts.of(flags, hosts)
        if isinstance(self.task, GlobalBatch) and is_stream(train_set):
            raise InputError("GlobalBatch needs full batches on every rank, which a stream does not promise")
        if isinstance(self.task, GlobalBatch) and self.layout.data > 1 and not flags.dry_run:
            gathering.current.group = dist.group.WORLD
            if self.layout.splits_model:
                gathering.current.group = dist.new_subgroups_by_enumeration(self.layout.groups("data"))[0]
        return planner

    def find_start(self) -> None:
        """The step and the weights to start from, the last step, and whether a validation comes first."""
        settings, flags, job = self.settings, self.flags, self.job
        self.done, source = self.find_checkpoint()
        self.init_from = None if self.done else flags.init_from and load.locate_weights(flags.init_from, job)
        if self.init_from:
            settings.notes.append(
                f"{'Validating' if flags.eval_only else 'Starting from'} the weights of {self.init_from}."
            )
        self.check_source(source or self.init_from)
        if (
            flags.branch_from
            and flags.schedule == "wsd"
            and "decay_steps" not in settings.given
            and self.length != settings.stored["max_steps"]
        ):
            flags.decay_steps = max(0, self.length - self.done)
        settings.notes += schedule.describe_jump(settings, self.done) if self.done else []
        limits = filter(None, [self.length, flags.stop_after, DEV_STEPS * flags.dev])
        self.last_step = 0 if flags.eval_only else min(limits)

        # A pretrained model is scored before it trains, and so is one whose --keep_best may be misspelt.
        # A step is saved before it is validated, so the last job may have left that validation undone.
        unsure = flags.keep_best and best.parse(flags.keep_best)[0] != "val_loss"
        self.validate_first = bool(self.task.pretrained or flags.eval_only or unsure)
        if self.done:
            due = self.validation_due(self.done)
            self.validate_first = due and not job.once(lambda: self.folder.validated(self.done))
        self.has_work = not flags.dry_run and (self.done < self.last_step or self.validate_first)
        self.last_step = max(self.last_step, self.done)
        if not self.has_work and not flags.dry_run:
            settings.notes.append(
                "Nothing is left to train or to validate. To go on, raise --max_steps. To validate again, "
                "pass --eval_only."
            )
        if self.done and flags.keep_best:
            self.checkpoints.folder.scores = job.once(self.earlier_scores)

    def earlier_scores(self) -> dict[int, float]:
        saved = set(self.folder.checkpoints.steps())
        rows = (row for row in self.folder.metrics.rows() if row["step"] in saved and "loss" not in row)
        scores = {row["step"]: best.score(str(self.flags.keep_best), row) for row in rows}
        return {step: score for step, score in scores.items() if math.isfinite(score)}

    def find_checkpoint(self) -> tuple[int, Path | None]:
        """The step that this job starts after, and its checkpoint."""
        settings, stored, flags, job = self.settings, self.settings.stored, self.flags, self.job
        if settings.started and stored["run"]["samples"] != self.samples:
            raise InputError(
                f"the data have changed: this run has {stored['run']['samples']} training and validation "
                f"samples, and now there are {self.samples}. Put them back, or start a new run with "
                "--init_from."
            )
        if not stored:
            settings.notes += [plan.no_such_run(self.path)] if flags.resume and not restarts.count() else []
            return 0, None
        if flags.branch_from and not job.once(self.folder.checkpoints.steps):
            source = load.locate_weights(flags.branch_from, job)
            settings.notes.append(f"Branching from {source}.")
            if flags.dry_run:
                return manifest.read(source)["step"], source
            self.checkpoints.saver.wait()  # its first use locks the run folder
            job.once(lambda: branching.branch(source, stored, self.folder))
        if flags.dry_run:  # which takes no lock and moves nothing
            done, damaged = load.newest(self.folder.checkpoints, job)
            settings.notes += [f"Warning: step_{step} is damaged: {why}." for step, why in damaged.items()]
            if done:
                settings.notes.append(f"Resuming from step {done}.")
        else:
            done = self.checkpoints.found
        if not done:
            settings.notes.append("There is no checkpoint to resume, so this run starts from the beginning.")
        return (done, self.folder.checkpoints.at(done)) if done else (0, None)

    def check_source(self, source: Path | None) -> None:
        """Refuse weights of another model. Checkpoints leave out a base that build_model() can make again."""
        tensors = load.weights_in(source) if source else {}
        frozen = {name for name, weight in self.net.named_parameters() if not weight.requires_grad}
        self.adapters_only = has_adapters(self.net) and frozen.isdisjoint(tensors)
        vars(self.net)["save_trained_only"] = self.adapters_only
        if source:
            load.check_fit(Weights(self.net), source, tensors)

    def validation_due(self, step: int) -> bool:
        return step == self.last_step or every(step, self.flags.eval_every)

    def batches(self, dataset: Any) -> Batches:
        flags, layout, rank = self.flags, self.layout, self.job.rank
        task: Any = self.task
        part = layout.place(rank, "context")

        def collate(samples: list[Any]) -> Any:
            return task.context_part(task.collate(samples), part, layout.context)

        options: dict[str, Any] = {
            "batch_size": flags.batch_size,
            "global_batch_size": self.global_batch_size,
            "seed": flags.seed,
            "collate": collate if layout.context > 1 else task.collate,
            "count": task.tokens,
        }
        options |= {"share": (layout.place(rank, "data"), layout.data)} if layout.splits_model else {}
        with blame(type(task)):
            batches = (Stream if is_stream(dataset) else Batches)(self.job, dataset, **options)
        batches.dropout_rank = rank // layout.tensor  # a tensor group computes the same activations
        return batches

    def complete_state(self, state: State) -> State:
        """Add what checkpoints hold besides the model and the optimizer."""
        more: State = {"data": PerRank(self.train_batches)} if isinstance(self.train_batches, Stream) else {}
        if self.scaler.active:
            more["scaler"] = self.scaler
        if self.ema:
            more["ema"], self.ema.model = self.ema, state["model"]
        return more | state

    def logged(self, batches: list[Batch]) -> dict[str, Any]:
        """What the task has given to multinode.log() in this step, weighted as the loss is."""
        passes, means = list(logged_passes)[-len(batches) :], dict[str, Any]()
        logged_passes.clear()
        for values, batch in zip(passes, batches, strict=False):
            for name, value in values.items():
                if name in TAKEN or name.startswith("val_"):
                    raise InputError(f"multinode.log() needs another name than '{name}', which is taken")
                means[name] = means.get(name, 0) + value * (batch.weight / len(batches))
        return means

    def start_logging(self, done: int, model: nn.Module) -> Metrics:
        """Write flags.json, and open metrics.jsonl, the progress bar and W&B. Watch for slow ranks."""
        job, flags, stored = self.job, self.flags, self.settings.stored
        self.checkpoints.saver.wait()  # its first use locks the run folder
        self.base_checksum = sum(one.base_checksum for one in model.modules() if isinstance(one, TaskModule))
        run_id = job.once(lambda: self.record(stored["run"]["id"] if stored else uuid.uuid4().hex[:12], done))
        if not flags.dev and not flags.eval_only:
            job.watchdog.epilogue = f"To continue the run: {job.resume_command}"
        if job.rank == 0 and not isinstance(self.train_batches, Stream) and not self.layout.splits_model:
            restarts.tell(global_batch_size=self.global_batch_size)  # which allows fewer nodes
        writers: list[Writer] = []
        if job.rank == 0:
            names = {"entity": flags.entity, "project": flags.project_name, "name": flags.run_name}
            config = self.settings.values()
            writers += [Wandb(flags.wandb, self.path, self.last_of_step, **names, id=run_id, config=config)]
            writers += [Progress(job, done, self.length)]
            writers += [TensorBoard(self.path, done)] if flags.tensorboard else []
        flops = self.task.flops_per_token(self.parameters) if flags.precision != "fp32" else None
        metrics = Metrics(job, self.path, done=done, writers=writers, flops_per_token=flops)
        health = DivergenceCheck(job, self.scaler, flags.skip_bad_steps, self.train_batches, self.path)
        metrics.listeners.append(health)
        self.checkpoints.metrics, self.checkpoints.health = metrics, health
        if flags.eval_only and self.init_from and self.init_from.is_dir():
            metrics.first_step = manifest.read(self.init_from)["step"]
        if job.world_size > 1:
            timed = next(
                (module for module in model.modules() if isinstance(module, TaskModule | Stage)), model
            )
            Stragglers(job, timed, self.layout.place(job.rank, "pipeline"), self.layout.pipeline)
        if flags.compile:
            compile_cache.keep(job, run_id, done)
        if flags.profile:
            Profiler(job, self.path, done, self.last_step)
        return metrics

    def last_of_step(self, row: Mapping[str, Any]) -> bool:
        return "loss" not in row or not self.validation_due(row["step"])

    def record(self, run_id: str, done: int) -> str:
        job, settings = self.job, self.settings
        if not settings.stored and self.folder.exists():  # another job was quicker
            raise self.folder.taken()
        layout = {"script": Path(sys.argv[0]).name, "world_size": job.world_size, "nodes": len(job.nodes)}
        layout |= {"hosts": job.hosts, "device": job.device_info.name, "backend": job.backend}
        layout |= {"job": slurm.job_id(), "from_step": done, "restarts": slurm.restarted()}
        layout |= {"stalls": self.checkpoints.stalls}
        if agents := sorted({member["agent"] for member in job.watchdog.rendezvous.members} - {""}):
            layout["agents"] = agents  # by which ranks that torchrun starts again know their run
        about = {"format": FORMAT, "id": run_id, "samples": self.samples, "automatic": settings.automatic}
        about["chosen"] = settings.chosen
        if self.adapters_only:
            about["base"] = self.base_checksum
            if done and settings.stored["run"].get("base") != about["base"]:
                raise InputError(
                    "the frozen weights are not those that this run's adapters were trained on, and its "
                    "checkpoints hold only the adapters. Put the base model back as it was."
                )
        self.folder.write(
            settings.values() | {"run": about, "versions": roll_call.versions(), "layout": layout}
        )
        restarts.tell(recorded=True)
        return run_id

    def last_words(self) -> str:
        step = self.job.step
        if self.flags.dry_run:
            return "Dry run: the flags and the data are in order, and nothing was trained."
        if self.flags.eval_only:
            return (
                f"The scores are in {self.folder.metrics.path}."
                if self.folder.metrics.path.stat().st_size
                else "Stopped."
            )
        if self.flags.dev:
            return f"Dev run: {step} steps, a validation and a checkpoint went well."
        finished = step >= self.length and (not self.has_work or self.folder.validated(step))
        return requeue.conclude(self.job, finished)


def every(step: int, interval: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and step % interval == 0
