"""One job's part of a run. This puts its parts together in order; planning/ and origin.py decide."""

import contextlib
import functools
import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from multinode.checkpoint import load, manifest
from multinode.checkpoint.ema import Ema
from multinode.checkpoint.state import PerRank, State, TrainedOnly, Weights
from multinode.cluster import records
from multinode.cluster.job import Job
from multinode.data import Batch, Batches, StepBatches
from multinode.data.stream import Stream
from multinode.errors import InputError
from multinode.metrics import Metrics
from multinode.metrics.profiler import Profiler
from multinode.metrics.stragglers import Stragglers
from multinode.optim.scaler import Scaler
from multinode.recipe import compiling, continuing, muon, reporting, sameness
from multinode.recipe.divergence import DivergenceCheck, HealthyCheckpoints
from multinode.recipe.flags import AXES, Flags, deepspeed_json
from multinode.recipe.flags.settings import Settings
from multinode.recipe.folder import RunFolder
from multinode.recipe.launch import Launch
from multinode.recipe.origin import every, find_origin, search
from multinode.recipe.planning import axes, dry_run
from multinode.recipe.planning.costs import Costs, Option, Untraceable
from multinode.recipe.planning.plan import Facts, Plan, for_branch, make_plan, memory_advice
from multinode.recipe.validation import Best, Validation
from multinode.strategies.layout import Layout
from multinode.strategies.order import LayerOrder
from multinode.strategies.pipeline import Stage
from multinode.tasks import Task, adapters, batchnorm
from multinode.tasks.datasets import is_stream, size
from multinode.tasks.gathering import Gathering
from multinode.tasks.hooks import GlobalBatch
from multinode.tasks.loading import blame
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import count_parameters

__all__ = ["Run", "every"]


class Run:
    def __init__(self, launch: Launch, job: Job, net: nn.Module, train_set: Any, val_set: Any) -> None:
        """Decide what was left at "auto", find where the run stands, and print the plan."""
        settings, task, hosts = launch.settings, launch.task, launch.hosts
        self.job, self.task, self.net = job, task, net
        if any(getattr(settings.flags, name) > 1 for name in AXES):
            settings = axes.fit(settings, hosts, axes.limits(settings.flags, task, net, hosts))
        self.train_batches = make_batches(settings, job, axes.of(settings.flags, hosts), train_set)
        self.val_batches = make_batches(settings, job, axes.of(settings.flags, hosts), val_set)

        if settings.flags.optimizer == "muon":
            settings = settings.with_notes(muon.describe(settings.flags, task, net))

        job.group.open()  # the ranks tell each other of their devices as they connect
        costs = Costs(task, net, hosts, self.train_batches.example, job.device.type == "cuda")
        samples = size(train_set), size(val_set)
        batchnorms = sum(layer.training for layer in batchnorm.layers(net).values())
        facts = Facts(hosts, job.group.device_infos, *count_parameters(net), samples, batchnorms)
        plan = make_plan(settings, facts, functools.partial(trace_options, job, costs))
        if advice := memory_advice(plan.flags):
            job.watchdog.add_advice("memory", advice)

        flags = plan.flags
        self.path = flags.out_dir / str(flags.run_name)
        self.folder = RunFolder(self.path)
        if flags.dev and not flags.profile and not flags.dry_run and job.rank == 0:
            job.on_finish(lambda: shutil.rmtree(self.path))
        self.data, data_are_new = job.once(lambda: self.check_data(plan))
        self.save_every, minutes = flags.save_intervals()
        self.checkpoints = HealthyCheckpoints(job, self.path, keep=flags.keep_checkpoints, minutes=minutes)
        found = search(settings, job, self.folder, self.checkpoints)
        self.source, self.adapters_only = found.source, check_source(found.source, net)
        if flags.eval_only and found.source:
            sameness.check_classes(found.source, task.classes())
        self.plan = plan = for_branch(plan, found.done)
        origin = find_origin(plan, found)

        # A script may have taken launch.flags before this, so that very object gets the decided values.
        vars(launch.flags).update(vars(plan.flags), checkpoint_every=self.save_every)
        self.flags, self.layout, self.length = launch.flags, plan.layout, plan.length
        self.global_batch_size, self.accumulation = plan.global_batch_size, plan.accumulation
        self.done, self.last_step, self.init_from = origin.done, origin.last_step, origin.init_from
        self.validate_first, self.has_work = origin.validate_first, origin.has_work
        # The step after which the run has trained on these data.
        self.data_since = (
            self.done if data_are_new else job.once(lambda: self.folder.read_data().get("since", 0))
        )
        self.reduce_dtype = torch.bfloat16 if flags.reduce_dtype == "bf16" else torch.float32
        self.compile_whole = compiling.whole(plan)
        self.scaler = Scaler(
            job, flags.precision == "fp16", flags.skip_bad_steps > 0, **deepspeed_json.loss_scaling(flags)
        )
        self.ema = Ema(flags.ema) if flags.ema else None
        self.evaluated = self.source if flags.eval_only and self.source and self.source.is_dir() else None
        best = (
            Best(flags.keep_best, job, self.checkpoints, self.folder)
            if flags.keep_best and not flags.eval_only
            else None
        )
        gathering = connect_data_ranks(task, net, plan, job)
        self.order = LayerOrder(job)
        self.validation = Validation(
            job,
            plan,
            self.val_batches,
            gathering,
            self.order,
            ema=self.ema,
            ema_from=self.evaluated,
            best=best,
        )

        self.resume_command = job.once(lambda: continuing.command(flags, job.watchdog.member.launcher))
        self.doubt: str | None = None  # of a dry run
        job.stop.move_to(self.done, self.last_step)
        job.finish_with(self.last_words)
        if job.rank == 0:
            job.say(
                "\n".join(
                    [reporting.describe(plan, origin, job, self.path), *task.describe(net, flags.dry_run)]
                )
            )
        if flags.dry_run and job.rank == 0:
            job.mark("estimating memory", slow=True)
            refuse_unwritable(self.path)
            lines, self.doubt = dry_run.report(plan, costs, alone=job.world_size == 1)
            job.say("\n".join(lines))
        job.mark("wrapping the model", slow=True)

    def check_data(self, plan: Plan) -> tuple[dict[str, Any], bool]:
        """Their fingerprint, and whether it differs from that of the run so far."""
        if plan.flags.dev or plan.flags.eval_only:
            return {}, False
        self.job.mark("checking the data", slow=True)
        data = sameness.describe_data(self.task, self.train_batches, self.val_batches)
        if note := sameness.check_data(plan, self.folder, data):
            self.job.say(note)
        return data, bool(note)

    def complete_state(self, state: State) -> State:
        """Add what checkpoints hold besides the model and the optimizer."""
        if "optimizer" in state:
            muon.refuse_if_ignored(self.flags, [state["optimizer"]])
        more: State = {}
        if isinstance(
            self.train_batches, Stream
        ):  # the place in an earlier stream means nothing in a new one
            more["data"] = PerRank(self.train_batches, restored=self.data_since != self.done)
        if self.adapters_only:
            state = state | {"model": TrainedOnly(state["model"])}
        if self.scaler.active:
            more["scaler"] = self.scaler
        if self.ema:
            self.ema.follow(state["model"])
            more["ema"] = self.ema
        return more | state

    def start_logging(self, done: int, model: nn.Module) -> Metrics:
        """Write flags.json, and open metrics.jsonl, the progress bar and W&B. Watch for slow ranks."""
        job, flags, plan = self.job, self.flags, self.plan
        self.module = next(module for module in model.modules() if isinstance(module, TaskModule))
        if self.adapters_only and self.source:
            sameness.check_base(self.source, self.module.base_checksum)
        self.checkpoints.open()
        run_id = job.once(lambda: self.record(done))
        if not flags.dev and not flags.eval_only:
            job.watchdog.end_failures_with(f"To continue the run: {self.resume_command}")
        health = DivergenceCheck(job, self.scaler, flags.skip_bad_steps, self.train_batches, self.path)
        parameters = plan.facts.trained + plan.facts.frozen
        self.metrics = Metrics(
            job,
            self.path,
            done=done,
            writers=[]
            if job.rank
            else reporting.open_writers(plan, job, self.path, run_id, done, self.validation_due),
            flops_per_token=self.task.flops_per_token(parameters) if flags.precision != "fp32" else None,
            check=health,
            first_step=manifest.read(self.evaluated)["step"] if self.evaluated else 0,
        )
        self.checkpoints.guard_with(self.metrics, health)
        gradients = self.layout.splits_model or sends_gradients_as_they_come(flags)
        self.order.watch(self.net, self.layout, gradients, flags.sync_batchnorm, self.task.unused_parameters)
        if job.world_size > 1:
            timed = model if isinstance(model, Stage) else self.module
            Stragglers(job, timed, self.layout.place(job.rank, "pipeline"), self.layout.pipeline)
        if flags.compile:
            compiling.keep_cache(job, run_id, done)
        if flags.profile:
            Profiler(job, self.path, done, self.last_step)
        return self.metrics

    def record(self, done: int) -> str:
        """Write flags.json and data.json, and return the run's id."""
        stored = self.plan.settings.stored
        if not stored and self.folder.exists():  # another job was quicker
            raise self.folder.taken()
        if self.data and (self.data_since == done or not self.folder.data.exists()):
            self.folder.write_data(self.data | {"since": self.data_since})
        # This comes first, or a restart just after flags.json appears would take the run for someone else's.
        records.note(recorded=True)
        if not isinstance(self.train_batches, Stream) and not self.layout.splits_model:
            records.note(global_batch_size=self.global_batch_size)  # which allows fewer nodes
        run_id = stored["run"]["id"] if stored else uuid.uuid4().hex[:12]
        base = (
            {"base": self.module.base_checksum, "scales": adapters.scales(self.net)}
            if self.adapters_only
            else {}
        )
        self.folder.write(reporting.flags_json(self.plan, self.job, run_id, done, base))
        return str(run_id)

    def after_step(self, step: int, batches: StepBatches, loss: Tensor, grad_norm: Tensor, lr: float) -> None:
        """Move the average, and count the step. Only a step that is logged waits for the GPU."""
        self.order.compare()
        if self.ema:
            self.ema.update()
        values = {"loss": loss, "grad_norm": grad_norm} | self.logged(batches)
        self.metrics.add(step, samples=self.global_batch_size, tokens=batches.tokens, **values)
        if every(step, self.flags.log_every) or self.job.stopping:
            self.metrics.log(step, lr=lr, **self.scaler.values())

    def logged(self, batches: Sequence[Batch]) -> dict[str, Any]:
        """What the task has given to multinode.log() in this step."""
        return self.module.take_logged([batch.weight for batch in batches])

    def save_due(self, step: int) -> bool:
        return every(step, self.save_every) or self.checkpoints.due or self.job.stopping

    def validation_due(self, step: int) -> bool:
        return step == self.last_step or every(step, self.flags.eval_every)

    def last_words(self) -> str:
        step, metrics = self.job.step, self.folder.metrics.path
        if self.flags.dry_run and self.doubt:
            return f"Dry run: nothing was trained, and {self.doubt}."
        if self.flags.dry_run:
            return "Dry run: the flags and the data are in order, and nothing was trained."
        if self.flags.eval_only:
            return f"The scores are in {metrics}." if metrics.stat().st_size else "Stopped."
        if self.flags.dev:
            return f"Dev run: {step} steps, a validation and a checkpoint went well."
        finished = step >= self.length and (not self.has_work or self.folder.validated(step))
        return self.job.conclude(finished, self.resume_command)


def make_batches(settings: Settings, job: Job, layout: Layout, dataset: Any) -> Batches:
    flags, part = settings.flags, layout.place(job.rank, "context")
    task: Any = settings.task

    def collate_part(samples: list[Any]) -> Any:
        return task.context_part(task.collate(samples), part, layout.context)

    options: dict[str, Any] = {
        "batch_size": flags.batch_size,
        "global_batch_size": flags.global_batch_size,
        "seed": flags.seed,
        "collate": collate_part if layout.context > 1 else task.collate,
        "count": task.tokens,
        "dropout_rank": job.rank // layout.tensor,  # a tensor group computes the same activations
    }
    if layout.splits_model:
        options["share"] = layout.place(job.rank, "data"), layout.data
    with blame(type(task)):
        return (Stream if is_stream(dataset) else Batches)(job, dataset, **options)


def connect_data_ranks(task: Task, net: nn.Module, plan: Plan, job: Job) -> Gathering:
    """For what needs all samples of a batch: BatchNorm, and the loss of a GlobalBatch."""
    layout, flags, group = plan.layout, plan.flags, None
    if layout.splits_model or (job.device.type == "cpu" and not flags.dry_run):
        batchnorm.refuse_torchs_own(net)
    synchronized = flags.sync_batchnorm and batchnorm.layers(net)
    if (synchronized or isinstance(task, GlobalBatch)) and layout.data > 1 and not flags.dry_run:
        group = (
            dist.new_subgroups_by_enumeration(layout.groups("data"))[0]
            if layout.splits_model
            else dist.group.WORLD
        )
    if group and synchronized:
        batchnorm.synchronize(net, group, may_branch=task.unused_parameters)
    gathering = Gathering(group)
    if isinstance(task, GlobalBatch):
        task.gather_with(gathering)
    return gathering


def sends_gradients_as_they_come(flags: Flags) -> bool:
    """DDP and ZeRO-1 send them in a fixed order, and Horovod pairs them by name."""
    if flags.strategy.startswith("deepspeed"):
        zero = deepspeed_json.for_engine(flags)[deepspeed_json.ZERO]
        return zero["stage"] > 1 or bool(zero.get("overlap_comm"))
    return flags.strategy in ("fsdp", "fairscale")


def trace_options(job: Job, costs: Costs, flags: Flags, shardings: list[dict[str, Any]]) -> list[Option]:
    def trace() -> list[Option]:
        with contextlib.suppress(Untraceable):
            return costs.options(flags, shardings, flags.batch_size)
        return []

    job.mark("estimating memory", slow=True)
    return job.once(trace)


def check_source(source: Path | None, net: nn.Module) -> bool:
    """Refuse weights of another model. Returns whether checkpoints can leave out a base that is frozen."""
    tensors = load.weights_in(source) if source else {}
    frozen = {name for name, weight in net.named_parameters() if not weight.requires_grad}
    adapters_only = adapters.has_adapters(net) and frozen.isdisjoint(tensors)
    if source:
        sameness.check_output_adapter(source, tensors, net)
        weights = Weights(net, keep_names=True)
        load.check_fit(weights.without_frozen() if adapters_only else weights, source, tensors)
    if source and adapters_only:
        sameness.check_scales(source, net)
    return adapters_only


def refuse_unwritable(folder: Path) -> None:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"cannot write to {folder}, since {nearest} is no folder that you may write to")
