"""The versions of other packages that our parts need.

Installing multinode must change no package that the user has, so pip enforces none of these. Each part checks
its own when it is used. The extras in pyproject.toml state the same bounds.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import shlex
from typing import Any

from multinode.errors import InputError

NEWEST_TORCH = "2.16"  # that the tests have run on
# The oldest version that works, and the first that may not.
BOUNDS = {
    "torch": ("2.11", None),  # `multinode run` needs only 2.1
    "fire": ("0.7", None),
    "safetensors": ("0.6", None),
    "lightning": ("2.6.6", "2.7"),  # multinode/lightning/ replaces some of its private methods
    "wandb": ("0.31", None),  # before it, the offline parts of a resumed run replace each other
    "deepspeed": ("0.20.3", "0.20.4"),  # its checkpoints need private calls
    "fairscale": ("0.4.13", "0.4.14"),
    "pillow": ("10.3", None),  # an older one opens a 16-bit PNG as 32 bits
    "timm": ("1.0.21", None),
    "transformers": ("5", None),  # under 4, an expert that gets no token has no gradient
    "peft": ("0.18", None),
    "datasets": ("4", None),
    "torchdata": ("0.11", None),
}


def requirement(package: str) -> str:
    oldest, too_new = BOUNDS.get(package, (None, None))
    return package + f">={oldest}" * bool(oldest) + f",<{too_new}" * bool(too_new)


def install_command(*packages: str) -> str:
    installer = "pip install"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if (
            importlib.metadata.distribution("multinode").read_text("INSTALLER") == "uv"
        ):  # then there is no pip
            installer = "uv add" if os.path.exists("uv.lock") else "uv pip install"
    return f"{installer} {shlex.join(map(requirement, packages))}"


def numbers(version: str) -> list[int]:
    """A container's 2.11.0a0+git counts as 2.11.0."""
    return [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]


def lack(package: str) -> str | None:
    """The package and its bounds, if this Python has none or another version."""
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None if importlib.util.find_spec(package) else package  # a checkout has no version to check
    oldest, too_new = BOUNDS[package]
    if numbers(version) < numbers(oldest) or (too_new and numbers(version) >= numbers(too_new)):
        return f"{requirement(package)} (this Python has {version})"
    return None


def problem(*packages: str) -> str | None:
    """What is wrong with these packages, as the end of a sentence that begins with what needs them."""
    lacking = {package: text for package in packages if (text := lack(package))}
    return f"needs {' and '.join(lacking.values())}: {install_command(*lacking)}" if lacking else None


def require(wanted_by: str, *packages: str) -> None:
    if found := problem(*packages):
        raise InputError(f"{wanted_by} {found}")


def need(module: str, wanted_by: str) -> Any:
    """Import an optional package. Any transformers can tokenize, so only the hf task checks its version."""
    if (package := module.partition(".")[0]) in BOUNDS and package != "transformers":
        require(wanted_by, package)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0].replace("PIL", "pillow")
        raise InputError(f"{wanted_by} needs {package}: {install_command(package)}") from None


def untested(torch: str) -> list[str]:
    """A line for the log, if this version of torch is newer than any that we have tested."""
    if numbers(torch)[:2] <= numbers(NEWEST_TORCH):
        return []
    return [f"torch {torch} is newer than {NEWEST_TORCH}, the last that multinode was tested with."]
