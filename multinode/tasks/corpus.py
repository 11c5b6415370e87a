"""Finding and reading data files, and caching what is made from them."""

import hashlib
import json
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from multinode.errors import InputError
from multinode.files import read_lines, replacing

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


def find_text(path: Path | None) -> list[Path]:
    """With no path, the source of Python's standard library: real text that every compute node has."""
    return find_files(path) if path else sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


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


def documents(files: list[Path], field: str) -> Iterator[tuple[str, bool]]:
    """The records of JSON Lines files and the text of the others, with whether a document ends there."""
    for file in files:
        if file.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            yield from ((text, True) for text in records(file, field))
            continue
        lines: list[str] = []
        size = 0
        for line in read_lines(file):
            if size > 2**20:  # a large file comes in pieces
                yield "".join(lines), False
                lines, size = [], 0
            lines.append(line)
            size += len(line)
        if lines:
            yield "".join(lines), True


def records(file: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{file}:{number}: {error.msg}. JSON Lines has one object a line.") from None
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            raise InputError(f'{file}:{number}: expected an object such as {{"{field}": "some text"}}')
        if record[field]:
            yield record[field]
