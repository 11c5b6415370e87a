"""Set up a strategy's library from the flags. Each is imported only when its strategy is chosen."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from multinode import strategies
from multinode.cluster.job import Job
from multinode.recipe.flags import Flags, batch, deepspeed_json
from multinode.recipe.run import Run
from multinode.strategies import ddp
from multinode.strategies.engine import Engine
from multinode.tasks.module import TaskModule


def engine(flags: Flags, job: Job, model: TaskModule, make_optimizer: Callable[[], Optimizer]) -> Engine:
    """For vanilla.py under DeepSpeed, FairScale or Horovod."""
    if strategies.family(flags.strategy) == "deepspeed":
        from multinode.strategies.deepspeed import deepspeed_engine, zero

        config = zero.join(job, **deepspeed_options(flags))
        zero.materialize(model, job.device, config)
        return deepspeed_engine.Engine(model, make_optimizer(), config)
    model.materialize(job.device)
    if flags.strategy == "fairscale":
        from multinode.strategies.fairscale import fairscale_engine

        return fairscale_engine.Engine(model, make_optimizer(), job.world_size)
    from multinode.strategies.horovod import horovod_engine

    accumulation = batch.accumulation(flags, job.world_size)
    return horovod_engine.Engine(model, make_optimizer(), job, accumulation)


def lightning_strategy(run: Run) -> Any:
    """For lightning_train.py. Each class is in multinode/strategies/<name>/<name>_strategy.py."""
    flags, job, layout = run.flags, run.job, run.layout
    name = "fsdp" if layout.splits_model else strategies.family(flags.strategy)  # fsdp can also replicate
    options: dict[str, Any] = {}
    if name == "ddp":
        options = ddp.options(run.net) | {"find_unused_parameters": run.task.unused_parameters}
        options |= {"ddp_comm_hook": ddp.bf16_all_reduce} if flags.reduce_dtype == "bf16" else {}
    elif name == "fsdp":
        options = {"layout": layout, "reshard_every": flags.reshard_every, "reduce_dtype": run.reduce_dtype}
    elif name == "deepspeed":
        options = deepspeed_options(flags)
    return strategies.for_lightning(
        name, job, scaler=run.scaler, complete_state=run.complete_state, **options
    )


def deepspeed_options(flags: Flags) -> dict[str, Any]:
    config, source = deepspeed_json.for_engine(flags), deepspeed_json.path_of(flags)
    return {"config": config, "hybrid_shard": flags.hybrid_shard, "source": source}
