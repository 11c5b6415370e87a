"""Find the user's own modules: those that pip has not installed, whether they are imported yet or not."""

import contextlib
import importlib.util
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
MOST_NAMES, MOST_IN_A_FOLDER = 5000, 500  # limits on the search, since a project may hold its data too


def is_own(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file or file.startswith(STANDARD_LIBRARY)
    return file.endswith(".py") and not installed


def loaded() -> dict[str, Path]:
    """The user's imported modules, by name. It reads __dict__, since getattr makes a lazy module import."""
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in list(sys.modules.values()))
    files = {spec.name: spec.origin for spec in specs if spec and spec.origin and is_own(spec.origin)}
    return {name: Path(file) for name, file in files.items() if name != "__main__"}


def importable(folders: Iterable[str]) -> dict[str, Path]:
    """The modules, by name, that `import` would find in these folders of sys.path. Nothing is imported."""
    found = {}
    for folder in {Path(folder).absolute() for folder in folders if is_own(f"{os.path.abspath(folder)}/.py")}:
        places: dict[str, list[str]] = {}
        for file in sources(folder):
            parts = file.relative_to(folder).with_suffix("").parts
            if parts[0] not in places:
                places[parts[0]] = where(parts[0])
            if str(folder / file.relative_to(folder).parts[0]) in places[parts[0]]:
                found[".".join(parts).removesuffix(".__init__")] = file
    return found


def where(name: str) -> list[str]:
    """The file or folders that `import name` would use. They may belong to an installed package."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return [os.path.abspath(path) for path in spec.submodule_search_locations or [spec.origin or ""]]
    return []


def sources(root: Path) -> Iterator[Path]:
    """The Python files under `root`. A folder without any may hold data, so its subfolders come last."""
    waiting, budget = deque([root]), MOST_NAMES
    while waiting and budget > 0:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as listing:
            entries = list(itertools.islice(listing, MOST_IN_A_FOLDER))
            budget -= len(entries) + 10
            if any(entry.name in ("pyvenv.cfg", "conda-meta", "code.json") for entry in entries):
                continue  # an environment, or a run's copy of the code
            named = [entry for entry in entries if entry.name.removesuffix(".py").isidentifier()]
            files = [Path(entry) for entry in named if entry.name.endswith(".py")]
            folders = [Path(entry) for entry in named if entry.is_dir() and entry.name != "__pycache__"]
            (waiting.extendleft if files else waiting.extend)(folders)
            yield from files


def edited(folder: Path, since: float) -> list[str]:
    return [str(file) for file in sources(folder) if os.path.exists(file) and file.stat().st_mtime > since]


def listed(files: list[str]) -> str:
    return ", ".join(files[:8]) + (f" and {len(files) - 8} more" if len(files) > 8 else "")
