"""How much --compile takes at a time, and its cache."""

import contextlib

import torch

from multinode.cluster.job import Job, parts_of
from multinode.files import cache_folder, replacing
from multinode.recipe.planning.plan import Plan

SMALL = 200e6  # parameters


def whole(plan: Plan) -> bool:
    """Whether to compile the model as one graph, and not block by block.

    That saves the host a call for each block, which only a small model notices, and takes longer to compile.
    Only DDP can still send a graph's gradients while its backward pass runs.
    """
    replicated = plan.flags.strategy == "ddp" and not plan.layout.splits_model
    return (
        replicated
        and not plan.flags.activation_checkpointing
        and plan.facts.trained + plan.facts.frozen < SMALL
    )


def keep_cache(job: Job, run_id: str, done: int) -> None:
    """Keep what torch.compile has made for the run's next job, which may be on nodes with empty caches."""
    # It holds code, so it is in the user's own cache, and not in a run folder that may be someone else's.
    path = cache_folder() / f"compiled_{run_id.encode().hex()[:32]}_{torch.__version__}.bin"
    if job.local_rank == 0 and path.exists():  # the ranks of a node share one cache
        torch.compiler.load_cache_artifacts(path.read_bytes())
    job.barrier()

    def store() -> None:
        if made := torch.compiler.save_cache_artifacts():
            with contextlib.suppress(OSError):  # without it, the next job only compiles again
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(made[0])

    if job.rank == 0:  # after the first step, which compiles
        parts_of(job).steps.on_step(lambda step: store() if step == done + 2 else None)
        parts_of(job).ending.on_finish(lambda: store() if job.step < done + 2 else None)
