"""The five ways to spread a job. A library is imported only when its strategy is chosen."""

import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from multinode import packages
from multinode.errors import InputError

if TYPE_CHECKING:
    from multinode.cluster.job import Job

HERE = Path(__file__).parent
FAMILIES = ("ddp", "fsdp", "deepspeed", "fairscale", "horovod")
INSTALL = {
    "deepspeed": "pip install deepspeed==0.20.3",
    "fairscale": "pip install fairscale==0.4.13",
    "horovod": f"make horovod (or: {shlex.join(['bash', str(HERE / 'horovod/build.sh'), sys.executable])})",
}


def family(strategy: str) -> str:
    """deepspeed_stage_3 -> deepspeed"""
    return strategy.partition("_")[0]


def missing(name: str) -> str | None:
    """Why a strategy cannot run here."""
    if not (HERE / name / f"{name}_strategy.py").exists():
        return f"its folder {HERE / name} has been removed"
    if name in INSTALL and importlib.util.find_spec(name) is None:
        return f"{name} is not installed. Install it with: {INSTALL[name]}"
    problem = packages.problem(name) if name in packages.BOUNDS else None
    return problem and f"it {problem}"


def for_lightning(name: str, job: "Job", **options: Any) -> Any:
    """A Trainer's strategy, under which Autosave writes checkpoints that any other strategy resumes.

    `options` go to the class in <name>/<name>_strategy.py.
    """
    from multinode.strategies.deepspeed import PRESETS

    if name not in (*FAMILIES, *PRESETS):
        raise InputError(f"there is no strategy '{name}'. Choose from {', '.join([*FAMILIES, *PRESETS])}.")
    if problem := missing(family(name)):
        raise InputError(f"strategy {name}: {problem}")
    options |= {"preset": name} if name in PRESETS else {}
    module = importlib.import_module(f"{__name__}.{family(name)}.{family(name)}_strategy")
    return module.Strategy(job, **options)
