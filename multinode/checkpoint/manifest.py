"""checkpoint.json: a checkpoint's format version, and the checksums that prove it whole."""

import json
import zlib
from pathlib import Path
from typing import Any

from multinode.files import refuse_newer

NAME = "checkpoint.json"
# Format 1 holds a model and an optimizer. Format 2 may hold more entries, which a reader must not ignore.
# Format 3 changes only the contents of rank_<r>.pt, so a checkpoint without those files is written as 2.
FORMAT = 3


def fingerprint(file: Path) -> dict[str, int]:
    size = crc = 0
    with file.open("rb") as opened:
        while block := opened.read(2**24):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def write(folder: Path, step: int, tied: dict[str, str], files: dict[str, Any]) -> None:
    about = {"format": FORMAT if "rank_0.pt" in files else 2, "step": step, "tied": tied, "files": files}
    (folder / NAME).write_text(json.dumps(about | {"crc32": seal(about)}, indent=2) + "\n")


def read(folder: Path) -> dict[str, Any]:
    about: dict[str, Any] = json.loads((folder / NAME).read_bytes())
    refuse_newer(about["format"], FORMAT, folder / NAME)
    if about.pop("crc32") != seal(about):
        raise ValueError("changed")
    return about


def seal(about: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(about, sort_keys=True).encode())


def damage(folder: Path, rank: int = 0, world_size: int = 1) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files, if anything.

    Any other error, such as an unreachable file system, is raised, since it does not mean that the checkpoint
    is damaged.
    """
    try:
        files = read(folder)["files"]
    except FileNotFoundError:
        return f"{NAME} is missing"
    except (ValueError, KeyError, TypeError, RecursionError):
        return f"{NAME} has changed"
    for name in sorted(files)[rank::world_size]:
        if not (folder / name).exists():
            return f"{name} is missing"
        if (size := (folder / name).stat().st_size) != files[name]["bytes"]:
            return f"{name} has {size} bytes, not {files[name]['bytes']}"
        if fingerprint(folder / name) != files[name]:
            return f"{name} has changed"
    return None
