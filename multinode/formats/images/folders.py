"""Folders of images, one for each class. A folder is listed once, and again only after it has changed."""

import os
from pathlib import Path

from PIL import Image

from multinode.errors import InputError
from multinode.formats import cache, listing, splits
from multinode.formats.images.catalog import Catalog, Files, Group, Images, read_index, some, write_index
from multinode.formats.splits import SPLIT_OF_WORD


def read(root: Path, class_folder: str | None) -> Catalog:
    index = cache.place([], f"listing of {root.absolute()}")
    found = read_index(index) if index.exists() else None
    # Adding, removing or renaming a file changes the date of its folder, so no file need be looked at.
    if not found or any(changed(root / name) != date for name, date in found[0]["folders"].items()):
        cache.store(index, lambda path: write_listing(root, path))
        found = read_index(index)
    about, names, group_of = found

    tops = [name for name in about["folders"] if name and "/" not in name]
    # "train" may be a class, so folders count as splits only if all have the names of splits.
    depth = int(bool(tops) and all(name.lower() in SPLIT_OF_WORD for name in tops))
    paths = [Path(name) for name in about["filled"]]
    groups = (
        as_told(paths, depth, class_folder) if class_folder else [as_usual(path, depth) for path in paths]
    )

    notes, holding = [], {str(folder) for path in paths for folder in (path, *path.parents)}
    if empty := [name for name in about["folders"] if name and name not in holding]:
        notes.append(f"Folders with no image: {some(empty)}.")
    if inner := [str(path) for path in paths if len(path.parts) > depth + 1 and not class_folder]:
        notes.append(f"Folders that count as the class above them (see --class_folder): {some(inner)}.")
    others = [root / name for name in about["others"]]
    return Catalog(root, Files(root, names), group_of, groups, others, has_columns=False, notes=notes)


def as_usual(path: Path, depth: int) -> Group:
    """Read a path as CLASS/, or as SPLIT/CLASS/ if `depth` is 1."""
    split = SPLIT_OF_WORD.get("".join(path.parts[:1]).lower()) if depth else "train"
    inside = path.parts[depth:]
    return Group(split, inside[0] if inside else None, "/".join(inside))


def as_told(paths: list[Path], depth: int, class_folder: str) -> list[Group]:
    """Take the class from the folder that --class_folder names. Any other folder may name the split."""
    labels, rests = [], []
    for path in paths:
        parts = list(path.parts)
        labels.append(parts.pop(depth if class_folder == "first" else -1) if parts[depth:] else None)
        rests.append(Path(*parts))
    named = splits.of_folders(rests)
    return [Group(named[rest], label) for rest, label in zip(rests, labels, strict=True)]


def doubts(catalog: Catalog, train: Images) -> list[str]:
    """A sentence for the user if the folders that we took for classes may be something else."""
    paths = [Path(group.folder) for group in catalog.groups_of(train.numbers) if group.folder]
    held = [path for path, split in splits.of_folders(paths).items() if split in ("val", "test")]
    classes_above: dict[str, set[str]] = {}
    for path in paths:
        if len(path.parts) > 1:
            classes_above.setdefault(path.name, set()).add(path.parts[0])
    repeated = [name for name, classes in classes_above.items() if len(classes) > 1]
    if held:
        why = f"the folder {held[0]} may be meant to be held out"
    elif len(repeated) > 1:
        why = f"the folders {some(repeated)} come in several others"
    else:
        return []
    outer, inner = (some(sorted({path.parts[place] for path in paths})) for place in (0, -1))
    choice = f"If the classes are {outer}, pass --class_folder=first. "
    choice += f"If they are {inner}, pass --class_folder=last. " if inner != outer else ""
    return [f"In {catalog.path}, {why}. {choice}Or name the splits' folders with --data and --val_data."]


def image_suffixes() -> tuple[str, ...]:
    return tuple(suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN)


def changed(folder: Path) -> int | None:
    return folder.stat().st_mtime_ns if os.path.isdir(folder) else None


def write_listing(root: Path, index: Path) -> None:
    """List in the order of listing.find_files(), but without a file system request for each file."""
    suffixes = image_suffixes()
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
