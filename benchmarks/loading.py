"""Each rank's peak memory while a pretrained model is loaded and sharded, on CPUs.

python -m benchmarks.loading --devices=4 --strategy=fsdp, with any flags of the hf task
"""

import resource
import sys

import vanilla
from multinode import recipe
from multinode.cluster.job import parts_of
from multinode.copies import SCRIPTS_VERSION
from multinode.recipe.set_up import set_up
from multinode.tasks.datasets import load_datasets
from multinode.tasks.weights import build_model


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(launch: recipe.Launch) -> None:
    job = launch.connect()
    if launch.flags.strategy.startswith("deepspeed"):
        import deepspeed  # noqa: F401
    import peft  # noqa: F401

    imports = peak()
    train_set, val_set = load_datasets(launch.task, job, launch.flags.seed)
    net = build_model(launch.task, launch.flags.seed)
    run = set_up(launch, job, net, train_set, val_set)
    vanilla.distribute(run, job, net)
    worst, whole = max(job.gather(peak() - imports)), 4 * (run.plan.facts.trained + run.plan.facts.frozen)
    words = f"A rank's peak is {worst / 1e6:.0f} MB above the {imports / 1e6:.0f} MB of the imports"
    parts_of(job).ending.summarize_with(
        lambda: f"{words}: {worst / whole:.0%} of the fp32 model's {whole / 1e6:.0f} MB."
    )
    job.finish()


if __name__ == "__main__":
    model = [
        "--task=hf",
        "--model=HuggingFaceTB/SmolLM2-135M-Instruct",
        "--accelerator=cpu",
        "--wandb=disabled",
    ]
    main(recipe.start([*model, *sys.argv[1:]], version=SCRIPTS_VERSION))
