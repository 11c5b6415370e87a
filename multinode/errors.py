"""The failures that can be explained in a sentence, and so are shown without a traceback."""

import importlib
from typing import Any


class JobError(Exception):
    """The job cannot go on."""

    status = 1


class InputError(JobError):
    """A flag, a file or the way the job was launched is wrong."""

    status = 2


class Deadlock(JobError):
    """A deadlock from a rare race, so a restart is likely to succeed."""


def need(module: str, wanted_by: str) -> Any:
    """Import an optional package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = (error.name or module).partition(".")[0].replace("PIL", "pillow")
        raise InputError(f"{wanted_by} needs {package}: pip install {package}") from None
