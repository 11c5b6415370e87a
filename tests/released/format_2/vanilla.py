"""Train a model on any number of GPUs and nodes, in plain PyTorch.

python vanilla.py --devices=2                       two processes on this machine
sbatch vanilla.sh --run_name=first                  2 nodes x 4 GPUs
sbatch vanilla.sh --run_name=first --resume         go on from the newest checkpoint
python vanilla.py --task=my_task.py --strategy=fsdp your own model, sharded
python vanilla.py --help                            every flag

DDP and FSDP are written out. DeepSpeed, FairScale and Horovod insist on running parts of a step, so they come
as an `engine`. Delete its branches, and what is left is plain PyTorch.
"""

from multinode import recipe

if __name__ == "__main__":
    # Read the flags and check that all ranks are up before importing torch, which can take a minute.
    launch = recipe.start()

from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from multinode import Job
from multinode.checkpoint.replicas import copy_buffers_from_rank_0
from multinode.data import Batch
from multinode.metrics import Metrics
from multinode.optim.norm import by_mesh, total_norm
from multinode.recipe import libraries
from multinode.recipe.run import Run, every
from multinode.recipe.schedule import lr_factor
from multinode.strategies import context, ddp, fsdp, pipeline, tensor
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
    run = Run(launch, job, net, train_set, val_set)  # resolves "auto", and prints the plan
    if run.has_work:
        train(run, job, net)
    job.finish()  # waits for the last save, and requeues the job if its time is nearly up


def train(run: Run, job: Job, net: nn.Module) -> None:
    flags, checkpoints, scaler = run.flags, run.checkpoints, run.scaler  # scales the loss under fp16
    model, optimizer, engine = distribute(run, job, net)
    peak_rates = [group["lr"] for group in optimizer.param_groups]

    # Whatever is in this dictionary is saved and restored, on any number of ranks.
    state = run.complete_state(engine.state if engine else {"model": model, "optimizer": optimizer})
    done = checkpoints.restore(state, param_groups=False)
    if run.init_from:
        checkpoints.load_weights(state["model"], run.init_from)
    metrics = run.start_logging(done, model)  # metrics.jsonl, the screen and W&B

    loader = run.train_batches.after(done, run.last_step)  # a step's samples follow from its number
    if run.validate_first:
        validate(run, job, model, metrics)

    for step in job.steps(done, run.last_step):  # after a signal, this ends at the same step on every rank
        for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak * lr_factor(step, flags, run.task)
        batches = next(loader)
        if isinstance(model, pipeline.Stage):
            loss = model.forward_backward(batches, scaler)
        else:
            loss = forward_backward(run, job, model, engine, batches)

        job.mark("optimizer")  # tells the watchdog where this rank is, in case it hangs
        grad_norm = engine.step(flags.grad_clip, scaler) if engine else update(run, model, optimizer)
        if run.ema:
            run.ema.update()

        # Pass tensors: .item() would make the CPU wait for the GPU at every step.
        values = {"loss": loss, "grad_norm": grad_norm} | run.logged(batches)
        metrics.add(step, samples=run.global_batch_size, tokens=batches.tokens, **values)
        if every(step, flags.log_every) or job.stopping:
            metrics.log(step, lr=optimizer.param_groups[0]["lr"], **scaler.values())
        if every(step, flags.checkpoint_every) or checkpoints.due or job.stopping:
            checkpoints.save(step, state)  # in the background, and before a validation that might hang
        if run.validation_due(step):
            validate(run, job, model, metrics)
            if job.interrupted or run.validation.is_best:  # a signal may have come during the validation
                checkpoints.save(step, state)


def distribute(run: Run, job: Job, net: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer, Engine | None]:
    """Wrap the model and make its optimizer. Called with a batch, the wrapped model returns the loss."""
    flags, task = run.flags, run.task
    model = TaskModule(task, net, flags.seed, flags.precision, flags.compile, flags.activation_checkpointing)

    def make_optimizer() -> torch.optim.Optimizer:  # called after sharding, which replaces the parameters
        groups = parameter_groups(task, net, flags.lr, flags.weight_decay)
        own = own_optimizer(task, groups, flags.lr)
        return own or torch.optim.AdamW(groups, flags.lr, (flags.beta1, flags.beta2), flags.eps, fused=True)

    if flags.strategy == "fsdp" or run.layout.splits_model:
        sharded = shard(run, job, model)
        return sharded, need_elementwise(make_optimizer(), "fsdp"), None
    if flags.strategy == "ddp":
        model.materialize(job.device)
        if job.world_size == 1:  # alone, DDP would only copy the gradients
            return model, make_optimizer(), None
        unused = task.unused_parameters
        wrapped = DistributedDataParallel(model, find_unused_parameters=unused, **ddp.options(model))
        if flags.reduce_dtype == "bf16":
            wrapped.register_comm_hook(None, ddp.bf16_all_reduce)
        return wrapped, make_optimizer(), None
    engine = libraries.engine(flags, job, model, make_optimizer)  # multinode/strategies/<name>/vanilla.py
    return engine.module, engine.optimizer, engine


def shard(run: Run, job: Job, whole: Any) -> nn.Module:
    """Apply FSDP. Tensor, pipeline and context parallel each have one file in multinode/strategies/."""
    layout, model, net = run.layout, whole, whole.net
    # Plain FSDP has the one axis "shard". Under --hybrid_shard, each node is a row of ("replicate", "shard").
    mesh = DeviceMesh(job.device.type, layout.mesh(), mesh_dim_names=tuple(layout.axes))
    # By default, gradients are summed in fp32 for accuracy. Casting the inputs would round the targets too.
    policy = MixedPrecisionPolicy(model.dtype, run.reduce_dtype, cast_forward_inputs=False)
    reshard = False if run.flags.reshard_every == "step" or layout.pipeline > 1 else None

    if layout.context > 1:
        context.parallelize(net, layout)
    plan = tensor.resolve(net, whole.task.tensor_plan(net)) if layout.tensor > 1 else {}
    if layout.pipeline > 1:
        model = pipeline.Stage(whole, mesh.get_local_rank("pipeline"), layout.pipeline)
    for block in model.materialize_blocks(job.device):  # one by one, so no rank holds the whole model
        if layout.tensor > 1:
            tensor.parallelize(block, plan, mesh["tensor"])
        fsdp.prepare(block, mesh[layout.fsdp_axes], policy)  # for BatchNorm, and outputs that are views
        fully_shard(block, mesh=mesh[layout.fsdp_axes], mp_policy=policy, reshard_after_forward=reshard)
    if layout.pipeline > 1:
        model.connect(job, layout, run.accumulation)
    return model


def forward_backward(
    run: Run, job: Job, model: nn.Module, engine: Engine | None, batches: list[Batch]
) -> Tensor:
    """Accumulate one step's gradients, and return this rank's loss."""
    total = torch.zeros((), device=job.device)
    for batch in batches:
        with engine.sync(batch.last) if engine else gradient_sync(run, model, batch.last):
            job.mark("forward")
            loss = model(batch.data) * (batch.weight / len(batches))  # so that every token counts the same
            job.mark("backward")
            if engine:
                engine.backward(run.scaler.scale(loss))
            else:
                run.scaler.scale(loss).backward()
        total += loss.detach()
    return total


def gradient_sync(run: Run, model: nn.Module, last: bool) -> AbstractContextManager[object]:
    """Replicas need to exchange their gradients only after a step's last batch."""
    if isinstance(model, DistributedDataParallel) and not last:
        return model.no_sync()
    if isinstance(model, FSDPModule) and run.flags.reshard_every == "step":  # less traffic, and more memory
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
    elif isinstance(model, FSDPModule):  # each batch's gradients are sharded at once
        model.set_requires_all_reduce(last)
    return nullcontext()


def update(run: Run, model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
    """Clip and step. Returns the gradient's norm before clipping."""
    run.scaler.unscale(model)
    # These lines do what clip_grad_norm_() does, which cannot take a model that lies on several meshes.
    norm = model.total_norm() if isinstance(model, pipeline.Stage) else total_norm(model.parameters())
    if run.flags.grad_clip:
        for weights in by_mesh(model.parameters()):
            nn.utils.clip_grads_with_norm_(weights, run.flags.grad_clip, norm)
    run.scaler.update(norm, model)  # under fp16 or --skip_bad_steps, this drops a gradient that is not finite
    optimizer.step()
    # DDP's gradients live in its buckets. Set to None, they would accumulate in new memory.
    in_buckets = isinstance(model, DistributedDataParallel) and not model.find_unused_parameters
    optimizer.zero_grad(set_to_none=not in_buckets)
    return norm


@torch.no_grad()
def validate(run: Run, job: Job, model: nn.Module, metrics: Metrics) -> None:
    with metrics.paused(), closing(run.validation) as validation:
        copy_buffers_from_rank_0(job, model)  # BatchNorm's statistics differ between ranks
        model.eval()
        for batch in validation:  # each sample once, and under --ema once more with the average
            if job.out_of_time():  # after a signal, the next job validates this step
                break
            validation.add(model(batch.data, validate=True), batch.weight)  # padding has weight 0
        else:
            metrics.write(job.step, validation.result())
        model.train()


if __name__ == "__main__":
    main(launch)
