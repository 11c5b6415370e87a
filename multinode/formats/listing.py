"""Find the files under a folder."""

import os
import sysconfig
from pathlib import Path

from multinode.errors import InputError

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def visible(path: Path | os.DirEntry[str]) -> bool:
    return not (path.name.startswith(".") or path.name.endswith("~") or path.name.lower() in CLUTTER)


def find_files(path: Path) -> list[Path]:
    """The file itself, or the files under a folder, in an order that is the same everywhere."""
    if not path.exists():
        raise InputError(f"--data: {path} does not exist")
    if not os.access(path, os.R_OK):
        raise InputError(f"--data: no permission to read {path}")
    if not path.is_dir():
        return [path]
    return [file for entry in sorted(filter(visible, path.iterdir())) for file in find_files(entry)]


def find_text(path: Path | None) -> list[Path]:
    """The files under the path, or else Python's standard library, which is text that every node has."""
    return find_files(path) if path else sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
