"""How long a checkpoint of 100M parameters holds up training: python -m benchmarks.saving --devices=2

It takes the scripts' flags, such as --strategy, and --out_dir for the file system to try.
"""

import statistics
import sys
import time

from multinode import launch, strategies
from multinode.cluster.job import Job
from multinode.run.data import Data
from multinode.run.run import Run
from multinode.strategies import choosing
from multinode.tasks.model import Model


def main(started: launch.Launch) -> None:
    flags, task = started.settings.flags, started.settings.task
    job = Job(started.watchdog, flags)
    data, model = Data(task, flags, job), Model(task, flags)
    choosing.settle(started, job, model)
    run = Run(started, job, data, model)
    strategy = strategies.load(flags, "vanilla")(model, job)
    run.begin(strategy.state)

    pauses, wholes = [], []
    for step in run.steps():
        strategy.backward(strategy.module(step.batches[0].data))
        strategy.clip_gradients(flags.grad_clip)
        strategy.step()
        run.step = step.number
        job.barrier()
        began = time.perf_counter()
        run.save()
        job.barrier()  # training waits for the slowest rank
        pauses.append(time.perf_counter() - began)
        run.saver.wait()  # which makes it a blocking save
        wholes.append(time.perf_counter() - began)
    shares = [pause / whole for pause, whole in zip(pauses, wholes, strict=True)]
    run.say(f"First save: a pause of {pauses[0]:.2f} s, of {wholes[0]:.2f} s in all: {shares[0]:.0%}")
    pause, whole, share = (statistics.median(values[1:]) for values in (pauses, wholes, shares))
    run.say(f"Later saves: a pause of {pause:.2f} s, of {whole:.2f} s in all: {share:.0%}")
    run.finish()


if __name__ == "__main__":
    main(
        launch.start(["--layers=14", "--width=768", "--seq_len=8", "--batch_size=1", "--dev", *sys.argv[1:]])
    )
