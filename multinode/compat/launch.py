"""launch.start() of release 0.1.0."""

import sys
from pathlib import Path

from multinode import recipe
from multinode.errors import InputError
from multinode.recipe.flags import RESERVED, Flags
from multinode.recipe.settings import Settings, spelled
from multinode.tasks.hooks import ExactMetrics, GlobalBatch

# The choices of that release. A script of its time would take a later one for something else.
STAGES = [f"deepspeed_stage_{stage}" for stage in ("1", "2", "3", "2_offload", "3_offload")]
CHOICES = {"precision": ["auto", "fp32", "bf16"]}
CHOICES["strategy"] = ["auto", "ddp", "fsdp", "deepspeed", "fairscale", "horovod", *STAGES]


def start(argv: list[str] | None = None) -> recipe.Launch:
    return recipe.start(argv, check=refuse_later_flags)


def refuse_later_flags(settings: Settings) -> None:
    """Whether they come from the command line, from a file or from the run that is resumed."""
    settings.old_script, fields = True, vars(settings.task)
    if isinstance(settings.task, ExactMetrics | GlobalBatch):
        raise InputError(
            f"this copy of {Path(sys.argv[0]).name} is older than ExactMetrics and GlobalBatch. "
            "`multinode new FOLDER` writes today's scripts."
        )
    for name, value in vars(settings.flags).items():
        later = name not in RESERVED and (name in settings.given or value != getattr(Flags, name))
        ignored = later and name not in ("max_restarts", "checkpoint_minutes")  # these need no script's help
        if ignored or value not in CHOICES.get(name, [value]):
            raise InputError(
                f"this copy of {Path(sys.argv[0]).name} is older than --{spelled(name, fields)}={value}, and "
                "would ignore it. `multinode new FOLDER` writes today's scripts."
            )
