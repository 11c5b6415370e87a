"""Cache the files that are derived from the data, so that only the first job has to make them."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from multinode.files import cache_folder, replacing, writing


def place(sources: Iterable[Path], recipe: str) -> Path:
    """The path of a cached file. It depends on the user, since several may share one cache folder."""
    stamps = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in sources]
    key = repr([os.getuid(), recipe, *stamps])
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"


def cached(sources: Iterable[Path], recipe: str, write: Callable[[Path], None]) -> Path:
    """The path of the file that `write` makes. It is made again when a source or `recipe` changes."""
    path = place(sources, recipe)
    if not path.exists():
        store(path, write)
    return path


def store(path: Path, write: Callable[[Path], None]) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            partial.touch(0o600)  # the source files, or the folders that they are in, may be private
            write(partial)
