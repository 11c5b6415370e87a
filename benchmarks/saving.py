"""How long a checkpoint of 100M parameters holds up training: python -m benchmarks.saving --devices=2

It takes the scripts' flags, such as --strategy, and --out_dir for the file system to try.
"""

import statistics
import sys
import time

import vanilla
from multinode import Checkpoints, recipe
from multinode.cluster.job import parts_of
from multinode.copies import SCRIPTS_VERSION
from multinode.recipe.set_up import set_up
from multinode.tasks.datasets import load_datasets
from multinode.tasks.weights import build_model


def main(launch: recipe.Launch) -> None:
    job, flags = launch.connect(), launch.flags
    train_set, val_set = load_datasets(launch.task, job, flags.seed)
    net = build_model(launch.task, flags.seed)
    run = set_up(launch, job, net, train_set, val_set)
    engine = vanilla.distribute(run, job, net)
    state = engine.state

    checkpoints = Checkpoints(job, run.path)
    pauses, wholes, loader = [], [], run.train_batches.after(0)
    for step in range(1, run.origin.last_step + 1):
        vanilla.accumulate(job, engine, next(loader), run.scaler)
        engine.step(flags.grad_clip, run.scaler)
        if step == 1:  # as the loop does, in the background of its second step
            checkpoints.open().reserve(state)
            checkpoints.open().wait()
        job.barrier()
        began = time.perf_counter()
        checkpoints.save(step, state)
        job.barrier()  # training waits for the slowest rank
        pauses.append(time.perf_counter() - began)
        checkpoints.open().wait()  # which makes it a blocking save
        wholes.append(time.perf_counter() - began)
    shares = [pause / whole for pause, whole in zip(pauses, wholes, strict=True)]
    job.say(f"First save: a pause of {pauses[0]:.2f} s, of {wholes[0]:.2f} s in all: {shares[0]:.0%}")
    pause, whole, share = (statistics.median(values[1:]) for values in (pauses, wholes, shares))
    parts_of(job).ending.summarize_with(
        lambda: f"Later saves: a pause of {pause:.2f} s, of {whole:.2f} s in all: {share:.0%}"
    )
    job.finish()


if __name__ == "__main__":
    main(
        recipe.start(
            ["--layers=14", "--width=768", "--seq_len=8", "--batch_size=1", "--dev", *sys.argv[1:]],
            version=SCRIPTS_VERSION,
        )
    )
