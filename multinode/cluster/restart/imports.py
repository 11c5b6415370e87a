"""Find the user's own modules: those that are imported, or may be later, and that pip has not installed."""

import importlib.util
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*|[\w., \t]+)", re.MULTILINE)
MOST_FILES = 2000
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"


def is_own(file: str) -> bool:
    installed = "/site-packages/" in file or "/dist-packages/" in file or file.startswith(STANDARD_LIBRARY)
    return file.endswith(".py") and not installed


def loaded() -> dict[str, Path]:
    """By name. A lazy module would import more if it were asked for an attribute, so we read its __dict__."""
    specs = (getattr(module, "__dict__", {}).get("__spec__") for module in list(sys.modules.values()))
    files = {spec.name: spec.origin for spec in specs if spec and spec.origin and is_own(spec.origin)}
    return {name: Path(file) for name, file in files.items() if name != "__main__"}


def reachable(scripts: Iterable[Path], imported: Iterable[str], known: Iterable[str] = ()) -> dict[str, Path]:
    """By name, the nearest to the scripts first. An import that has not run yet counts too."""
    found: dict[str, Path] = {}
    waiting, seen = deque(name for script in scripts for name in imported_by(script, "")), set(known)
    waiting += imported
    while waiting and len(found) < MOST_FILES:
        name = waiting.popleft()
        if name in seen:
            continue
        seen.add(name)
        if not (file := locate(name)):
            continue
        found[name], package = file, name.rpartition(".")[0]
        waiting += [package] if package else []
        if file.name == "__init__.py":  # a package often imports its modules by names that it computes
            package = name
            waiting += (f"{name}.{other.stem}" for other in sorted(file.parent.glob("*.py")) if other != file)
        waiting += imported_by(file, package)
    return found


def imported_by(file: Path, package: str) -> Iterator[str]:
    """The names that may be modules. After `from a import b`, b may also be a function."""
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return
    for source, listed in IMPORT.findall(text):
        names = [part.split()[0] for part in re.sub(r"#.*|\(", "", listed).split(",") if part.strip()]
        if source.startswith("."):
            try:
                source = importlib.util.resolve_name(source, package)
            except ImportError:
                continue
        yield from [source, *(f"{source}.{name}" for name in names)] if source else names


def locate(name: str) -> Path | None:
    """The file of one of the user's modules. Nothing is imported."""
    top, *inner = name.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if not spec:
        return None
    files = [spec.origin] if spec.origin and not inner else []
    for folder in (spec.submodule_search_locations or []) if inner else []:
        files += [os.path.join(folder, *inner, "__init__.py"), os.path.join(folder, *inner) + ".py"]
    return next((Path(file).absolute() for file in files if is_own(file) and os.path.isfile(file)), None)
