"""Keep what is made from data files, so that only the first job makes it."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from multinode.files import cache_folder, replacing


def cached(sources: Iterable[Path], recipe: str, write: Callable[[Path], None]) -> Path:
    """A file made by `write`, and made again only when a source or the recipe changes."""
    key = repr([recipe, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sources)])
    folder = cache_folder()
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            write(partial)
    return path
