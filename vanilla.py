"""Train a model on any number of GPUs and nodes, in plain PyTorch.

python vanilla.py --devices=2                       two processes on this machine
sbatch vanilla.sh --run_name=first                  2 nodes x 4 GPUs
sbatch vanilla.sh --run_name=first --resume         go on from the newest checkpoint
python vanilla.py --task=my_task.py --strategy=fsdp your own model, sharded
python vanilla.py --help                            every flag

The loop talks to an `engine`, which distribute() chooses once. DDP and FSDP are written out below.
DeepSpeed, FairScale and Horovod have the same three methods, in their folders in multinode/strategies/.
"""

from multinode import recipe

if __name__ == "__main__":
    # Read the flags and check that all ranks are up before importing torch, which can take a minute.
    launch = recipe.start(version="0.4")  # of the package that this script was written for

from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from multinode import Job
from multinode.checkpoint.replicas import copy_buffers_from_rank_0
from multinode.data import Batch
from multinode.metrics import Metrics
from multinode.optim.clipping import clip
from multinode.optim.scaler import Scaler
from multinode.recipe import libraries
from multinode.recipe.muon import make_muon
from multinode.recipe.run import Run
from multinode.recipe.run_log import start_logging
from multinode.recipe.schedule import lr_factor
from multinode.recipe.set_up import set_up
from multinode.strategies import ddp, fsdp, pipeline, splitting
from multinode.strategies.engine import Engine, need_elementwise
from multinode.tasks.datasets import load_datasets
from multinode.tasks.module import TaskModule
from multinode.tasks.weights import build_model, own_optimizer, parameter_groups


def main(launch: recipe.Launch) -> None:
    job = launch.connect()  # picks this rank's GPU and interface, and sets MASTER_ADDR and MASTER_PORT
    dist.init_process_group(job.backend, rank=job.rank, world_size=job.world_size)

    flags, task = launch.flags, launch.task  # the task says what to train
    train_set, val_set = load_datasets(task, job, flags.seed)
    net = build_model(task, flags.seed, flags.dry_run)  # on the meta device, if the task has initialize()
    run = set_up(launch, job, net, train_set, val_set)  # resolves "auto", and prints the plan
    if run.origin.has_work:
        train(run, job, net)
    job.finish()  # waits for the last save, and requeues the job if its time is nearly up


def train(run: Run, job: Job, net: nn.Module) -> None:
    flags, checkpoints, scaler = run.flags, run.checkpoints, run.scaler  # scales the loss under fp16
    engine = distribute(run, job, net)
    forward_backward = pipeline.forward_backward if run.layout.pipeline > 1 else accumulate
    groups = engine.optimizer.param_groups
    peak_rates = [group["lr"] for group in groups]

    # Whatever is in this dictionary is saved and restored, on any number of ranks.
    state = run.complete_state(engine.state)
    done = checkpoints.restore(state, param_groups=False)
    if run.origin.init_from:
        checkpoints.load_weights(state["model"], run.origin.init_from)
    log = start_logging(run, engine.module)  # metrics.jsonl, the screen and W&B

    loader = run.train_batches.after(done, run.origin.last_step)  # a step's samples follow from its number
    if run.origin.validate_first:
        validate(run, job, engine.module, log.metrics)

    for step in job.steps(done, run.origin.last_step):  # after a signal, all ranks end at the same step
        for group, peak in zip(groups, peak_rates, strict=True):
            group["lr"] = peak * lr_factor(step, flags, run.task)
        batches = next(loader)
        loss = forward_backward(job, engine, batches, scaler)
        job.mark("optimizer")  # tells the watchdog where this rank is, in case it hangs
        grad_norm = engine.step(flags.grad_clip, scaler)
        if run.ema:
            run.ema.update()

        # These are tensors: .item() would make the CPU wait for the GPU at every step.
        log.after_step(step, batches, loss, grad_norm, groups[0]["lr"])
        if run.save_due():
            checkpoints.save(step, state)  # in the background, and before a validation that might hang
        if run.validation_due(step):
            validate(run, job, engine.module, log.metrics)
            if job.stopping or run.validation.is_best:  # a signal may have come during the validation
                checkpoints.save(step, state)


def accumulate(job: Job, engine: Engine, batches: list[Batch], scaler: Scaler) -> Tensor:
    """Add up one step's gradients, and return this rank's loss."""
    total = torch.zeros((), device=job.device)
    for batch in batches:
        with engine.sync(batch.last):  # replicas need to exchange their gradients only after the last batch
            job.mark("forward")
            loss = engine.module(batch.data) * (batch.weight / len(batches))  # so every token counts the same
            job.mark("backward")
            engine.backward(scaler.scale(loss))
        total += loss.detach()
    return total


@torch.no_grad()
def validate(run: Run, job: Job, model: nn.Module, metrics: Metrics) -> None:
    with metrics.paused(), closing(run.validation) as validation:
        copy_buffers_from_rank_0(job, model)  # under --sync_batchnorm=false, each rank has its own
        model.eval()
        for batch in validation:  # each sample once, and under --ema once more with the average
            if validation.out_of_time():  # after a signal, the next job validates this step
                break
            validation.add(model(batch.data, validate=True), batch.weight)  # padding has weight 0
        else:
            metrics.write(job.step, validation.result())
        model.train()


def distribute(run: Run, job: Job, net: nn.Module) -> Engine:
    """Wrap the model and make its optimizer. Called with a batch, the wrapped model returns the loss."""
    flags = run.flags
    model = TaskModule(
        run.task,
        net,
        flags.seed,
        flags.precision,
        compile=flags.compile,
        compile_whole=run.compile_whole,
        activation_checkpointing=flags.activation_checkpointing,
    )
    if run.layout.pipeline > 1:
        return Pipeline(run, job, model)
    if flags.strategy == "fsdp" or run.layout.splits_model:
        return FSDP(run, job, model)
    if flags.strategy == "ddp":
        return DDP(run, job, model)
    return libraries.engine(flags, job, model, lambda: make_optimizer(run))


def make_optimizer(run: Run) -> torch.optim.Optimizer:
    """Call this after sharding, which replaces the parameters."""
    flags = run.flags
    if flags.optimizer == "muon":
        return make_muon(flags, run.task, run.net)
    groups = parameter_groups(run.task, run.net, flags.lr, flags.weight_decay)
    own = own_optimizer(run.task, groups, flags.lr)
    return own or torch.optim.AdamW(groups, flags.lr, (flags.beta1, flags.beta2), flags.eps, fused=True)


class DDP:
    """Every rank holds the whole model, and the backward pass averages the gradients."""

    def __init__(self, run: Run, job: Job, model: TaskModule) -> None:
        model.materialize(job.device)
        self.module: Any = model
        self.alone, unused = job.world_size == 1, run.task.unused_parameters
        if not self.alone:  # alone, DDP would only copy the gradients
            self.module = DistributedDataParallel(model, find_unused_parameters=unused, **ddp.options(model))
            if run.flags.reduce_dtype == "bf16":
                self.module.register_comm_hook(None, ddp.bf16_all_reduce)
        # DDP's gradients live in its buckets. Set to None, they would accumulate in new memory.
        self.set_to_none = self.alone or unused
        self.optimizer = make_optimizer(run)
        self.state = {"model": self.module, "optimizer": self.optimizer}

    def sync(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last or self.alone else self.module.no_sync()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        norm = clip(self.module, max_norm, scaler)
        self.optimizer.step()
        self.optimizer.zero_grad(self.set_to_none)
        return norm


class FSDP:
    """Every rank holds a shard of each weight, and gathers a block while that block runs."""

    def __init__(self, run: Run, job: Job, model: Any) -> None:
        layout, self.module = run.layout, model
        # Weights that stay gathered between a step's batches cost memory, and save traffic.
        self.keep_whole = run.flags.reshard_every == "step" or layout.pipeline > 1
        # Plain FSDP has the one axis "shard". --hybrid_shard adds "replicate", across the nodes.
        mesh = DeviceMesh(job.device.type, layout.mesh(), mesh_dim_names=tuple(layout.axes))
        shards, reshard = mesh[layout.fsdp_axes], False if self.keep_whole else None
        # Gradients are summed in fp32 by default. Casting the inputs would round the targets too.
        policy = MixedPrecisionPolicy(model.dtype, run.reduce_dtype, cast_forward_inputs=False)
        for block in splitting.blocks(model, layout, mesh, job.device):  # applies tensor and context parallel
            fsdp.prepare(block, shards, policy)  # for BatchNorm, and outputs that are views
            fully_shard(block, mesh=shards, mp_policy=policy, reshard_after_forward=reshard)
        self.optimizer = need_elementwise(make_optimizer(run), "fsdp")
        self.state = {"model": model, "optimizer": self.optimizer}
        self.norm_of: Any = None  # the usual norm

    def sync(self, last: bool) -> AbstractContextManager[object]:
        if self.keep_whole:
            self.module.set_requires_gradient_sync(last)
            self.module.set_reshard_after_backward(last)
        else:  # each batch's gradients are sharded at once
            self.module.set_requires_all_reduce(last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, max_norm: float, scaler: Scaler) -> Tensor:
        norm = clip(self.module, max_norm, scaler, self.norm_of)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


class Pipeline(FSDP):
    """Every rank holds some of the layers, which are sharded among the ranks of its stage."""

    def __init__(self, run: Run, job: Job, model: TaskModule) -> None:
        stage = pipeline.Stage(model, run.layout.place(job.rank, "pipeline"), run.layout.pipeline)
        super().__init__(run, job, stage)
        stage.connect(job, run.layout, run.plan.accumulation)
        self.norm_of = stage.total_norm


if __name__ == "__main__":
    main(launch)
