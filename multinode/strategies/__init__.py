"""The five ways to spread a job. A library is imported only when its strategy is chosen."""

import importlib
import importlib.util
import shlex
import sys
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.flags import Flags
from multinode.settings import Settings

HERE = Path(__file__).parent
INSTALL = {
    "deepspeed": "pip install deepspeed==0.20.3",
    "fairscale": "pip install fairscale==0.4.13",
    "horovod": f"make horovod (or: {shlex.join(['bash', str(HERE / 'horovod/build.sh'), sys.executable])})",
}


def family(strategy: str) -> str:
    """deepspeed_stage_3 -> deepspeed"""
    return strategy.partition("_")[0]


def load(flags: Flags, script: str) -> Any:
    """The chosen strategy's class for a script: "vanilla" or "lightning"."""
    return importlib.import_module(f"multinode.strategies.{family(flags.strategy)}.{script}").Strategy


def missing(name: str) -> str | None:
    """Why a strategy cannot run here."""
    if not (HERE / name / "vanilla.py").exists():
        return f"its folder {HERE / name} has been removed"
    if name in INSTALL and importlib.util.find_spec(name) is None:
        return f"{name} is not installed. Install it with: {INSTALL[name]}"
    return None


def check(settings: Settings, world_size: int) -> None:
    """Refuse what can be known from the flags alone, before torch is imported."""
    flags = settings.flags
    if flags.strategy == "auto" and (flags.deepspeed_config or flags.hybrid_shard):
        flags.strategy = "deepspeed" if flags.deepspeed_config else "fsdp"
        settings.notes.append(f"--strategy=auto is {flags.strategy}, to go with the other flags.")
    name = family(flags.strategy)
    if name != "auto" and (problem := missing(name)):
        raise InputError(f"--strategy={flags.strategy}: {problem}")
    if flags.deepspeed_config and name != "deepspeed":
        raise InputError(f"--deepspeed_config does not apply to --strategy={flags.strategy}")
    if flags.hybrid_shard and name not in ("fsdp", "deepspeed"):
        raise InputError(f"--hybrid_shard applies to fsdp and deepspeed_stage_3, not to --strategy={name}")
    if settings.task.unused_parameters and name not in ("auto", "ddp"):
        raise InputError(
            f"--strategy={flags.strategy} cannot train a task with unused_parameters: it would wait for "
            "their gradients, or update them as if they were zero. Use --strategy=ddp."
        )
    if name == "deepspeed":
        from multinode.strategies.deepspeed import config

        config.adopt(settings, world_size)
