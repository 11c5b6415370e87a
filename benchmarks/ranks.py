"""What a step and a save cost rank 0 of many, on a fake process group: python -m benchmarks.ranks 8 512

No bytes move, so this shows only our own work. The thread that writes a checkpoint is left out: torch's
planner needs real answers, and on rank 0 it does handle a plan from every rank.
"""

import dataclasses
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

from benchmarks.timing import ROOT, words
from multinode import recipe
from multinode.cluster.job import parts_of
from multinode.cluster.ranks import Ranks
from multinode.copies import SCRIPTS_VERSION


def be_rank_0(ranks: int, folder: str) -> None:
    flags = words(layers=2, width=64, seq_len=16, batch_size=2, max_steps=300, checkpoint_every=20)
    flags += words(strategy="ddp", reduce_dtype="bf16", accelerator="cpu", eval_every=0, eval_samples=1)
    launch = recipe.start(flags + words(out_dir=folder, wandb="disabled"), version=SCRIPTS_VERSION)
    launch.flags.global_batch_size = 2 * ranks
    hosts = tuple(f"node{rank // 4}" for rank in range(ranks))
    launch = dataclasses.replace(launch, hosts=list(hosts))
    launch.arrival.watchdog.ranks = Ranks(hosts, hosts)

    import torch.distributed as dist
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    new_group, script = dist.new_group, runpy.run_path(str(ROOT / "vanilla.py"))
    job, marks = launch.connect(), list[tuple[str, float]]()
    parts_of(job).phases.on_mark(lambda phase, step: marks.append((phase, time.perf_counter())))

    def fake_group(*_: Any, **__: Any) -> Any:
        return new_group(backend="fake")

    with (
        mock.patch.object(recipe.Launch, "connect", return_value=job),
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, new_group=fake_group),
        mock.patch("multinode.checkpoint.save.Saver.guard"),
        mock.patch("multinode.strategies.ddp.bf16_all_reduce", noop_hook),  # a fake all-reduce has no result
    ):
        script["main"](launch)
    starts = [at for phase, at in marks if phase == "training"]
    step = statistics.median(end - start for start, end in zip(starts, starts[1:], strict=False))
    began = [at for phase, at in marks if phase == "saving"]
    saves = [min((at for at in starts if at > start), default=start) - start for start in began[::3]]
    print(
        f"{ranks} ranks: {1000 * step:.1f} ms per step, "
        f"and a pause of {1000 * statistics.median(saves):.1f} ms per save"
    )


if __name__ == "__main__":
    if len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as scratch:
            be_rank_0(int(sys.argv[1]), scratch)
    else:
        for count in (sys.argv[1:] or ["8", "512"]) * 2:
            command = [sys.executable, "-m", "benchmarks.ranks", count]
            output = subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
            print(output.splitlines()[-1])
