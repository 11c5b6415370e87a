"""Folders of images, one for each class. A folder is listed once, and again only after it has changed."""

import os
from pathlib import Path

from PIL import Image

from multinode.errors import InputError
from multinode.formats import cache, listing
from multinode.formats.images.catalog import Catalog, Files, Group, read_index, write_index
from multinode.formats.splits import SPLIT_OF_WORD


def read(root: Path) -> Catalog:
    index = cache.place([], f"listing of {root.absolute()}")
    found = read_index(index) if index.exists() else None
    # Adding, removing or renaming a file changes the date of its folder, so no file need be looked at.
    if not found or any(changed(root / name) != date for name, date in found[0]["folders"].items()):
        cache.store(index, lambda path: write_listing(root, path))
        found = read_index(index)
    about, names, group_of = found

    tops = [name for name in about["folders"] if name and "/" not in name]
    splits = {SPLIT_OF_WORD.get(name.lower()) for name in tops}
    # "train" may be a class, so folders count as splits only if all have the names of splits.
    has_splits = bool(splits) and None not in splits
    groups = [group_in(name.split("/"), has_splits) for name in about["filled"]]
    others = [root / name for name in about["others"]]
    return Catalog(root, Files(root, names), group_of, groups, others, has_columns=False)


def group_in(parts: list[str], has_splits: bool) -> Group:
    if not has_splits:
        return Group("train", parts[0] or None)
    return Group(SPLIT_OF_WORD.get(parts[0].lower()), parts[1] if len(parts) > 1 else None)


def changed(folder: Path) -> int | None:
    return folder.stat().st_mtime_ns if os.path.isdir(folder) else None


def write_listing(root: Path, index: Path) -> None:
    """The order is that of listing.find_files(), which would ask the file system about every single file."""
    suffixes = tuple(suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    folders: dict[str, int | None] = {}
    filled: dict[str, int] = {}  # the folders that have images, numbered
    names, group_of, others = [], [], []

    def visit(folder: str) -> None:
        folders[folder] = changed(root / folder)
        try:
            entries = sorted(os.scandir(root / folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"--data: cannot read {root / folder}: {error.strerror}") from None
        for entry in filter(listing.visible, entries):
            name = f"{folder}/{entry.name}" if folder else entry.name
            if entry.is_dir():
                visit(name)
            elif name.lower().endswith(suffixes):
                names.append(os.fsencode(name))
                group_of.append(filled.setdefault(folder, len(filled)))
            else:
                others.append(name)

    visit("")
    write_index(index, {"folders": folders, "filled": list(filled), "others": others}, names, group_of)
