"""Keep what is made from data files, so that only the first job makes it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from multinode.files import cache_folder, replacing, writing


def place(sources: Iterable[Path], recipe: str) -> Path:
    """Where the file is kept. Users who share a cache each have their own."""
    stamps = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources]
    key = repr([os.getuid(), recipe, *stamps])
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def cached(sources: Iterable[Path], recipe: str, write: Callable[[Path], None]) -> Path:
    """A file made by `write`, and made again only when a source or the recipe changes."""
    path = place(sources, recipe)
    if not path.exists():
        store(path, write)
    return path


def store(path: Path, write: Callable[[Path], None]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.touch(0o600)  # the data may be private, by its own mode or by that of a folder
            write(partial)
