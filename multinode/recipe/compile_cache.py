"""Keep what torch.compile has made for the run's next job, which may be on nodes with empty caches."""

import contextlib

import torch

from multinode.cluster.job import Job
from multinode.files import cache_folder, replacing


def keep(job: Job, run_id: str, done: int) -> None:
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
        job.on_step(lambda step: store() if step == done + 2 else None)
        job.on_finish(lambda: store() if job.step < done + 2 else None)
