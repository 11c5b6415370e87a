"""Finding data files, and caching what is made from them."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from multinode.errors import InputError
from multinode.files import replacing

CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def visible(path: Path) -> bool:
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


def cached(sources: Iterable[Path], recipe: str, write: Callable[[Path], None]) -> Path:
    """A file made by `write`, and made again only when a source or the recipe changes."""
    key = repr([recipe, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sources)])
    folder = Path(os.environ.get("MULTINODE_CACHE") or Path.home() / ".cache/multinode")
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            write(partial)
    return path
