"""Turn a configuration file of `accelerate launch` into the variables that it would give a script.

accelerate does the conversion in a separate process, so that no monitor has to import torch.
"""

import os
from pathlib import Path

from multinode.cluster.script.python import Python
from multinode.errors import InputError


def find(given: str | None, is_installed: bool) -> Path | None:
    """The given file, or else the one that `accelerate config` has written."""
    if given:
        return None if given == "none" else Path(given)
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    default = Path(home, "accelerate/default_config.yaml").expanduser()
    return default if os.path.isfile(default) and is_installed else None


def variables(file: Path, python: Python) -> dict[str, str]:
    try:
        return python.ask(Path(__file__).with_name("accelerate_variables.py").read_text(), str(file))
    except ValueError as problem:
        raise InputError(
            f"cannot follow accelerate's configuration {file}: {problem}. To run without it, put "
            "--accelerate_config=none before the script's name."
        ) from None
