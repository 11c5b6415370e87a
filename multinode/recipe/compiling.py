"""Whether --compile compiles the whole model or each block, and the cache of compiled code."""

import contextlib

import torch

from multinode.cluster.job import Job, parts_of
from multinode.files import cache_folder, replacing
from multinode.recipe.planning.plan import Plan

SMALL = 200e6  # parameters


def whole(plan: Plan) -> bool:
    """Whether to compile the model as one graph, and not block by block.

    One graph saves a CPU call per block, which matters only for a small model, and takes longer to compile.
    Only DDP can still overlap communication with the backward pass of a single graph.
    """
    replicated = plan.flags.strategy == "ddp" and not plan.layout.splits_model
    return (
        replicated
        and not plan.flags.activation_checkpointing
        and plan.facts.trained + plan.facts.frozen < SMALL
    )


def keep_cache(job: Job, run_id: str, done: int) -> None:
    """Keep what torch.compile has made for the run's next job, which may be on nodes with empty caches."""
    # The file holds code, so it goes in the user's cache and not in a run folder that others may own.
    path = cache_folder() / f"compiled_{run_id.encode().hex()[:32]}_{torch.__version__}.bin"
    if job.local_rank == 0 and path.exists():  # the ranks of a node share one cache
        torch.compiler.load_cache_artifacts(path.read_bytes())
    job.barrier()

    def store() -> None:
        if made := torch.compiler.save_cache_artifacts():
            with contextlib.suppress(OSError):  # without the file, the next job just compiles again
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(made[0])

    if job.rank == 0:  # after the first step, which compiles
        parts_of(job).steps.on_step(lambda step: store() if step == done + 2 else None)
        parts_of(job).ending.on_finish(lambda: store() if job.step < done + 2 else None)
