"""A table with a row for each image: its path, and perhaps its label and its split."""

import functools
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.formats import cache, listing, rows, splits
from multinode.formats.images.catalog import Catalog, Files, Group, read_index, some, write_index
from multinode.formats.images.folders import image_suffixes
from multinode.formats.images.reading import IMAGE_COLUMNS, Columns, Reading, split_doubt, split_in
from multinode.formats.tally import Tally

# These are the ways in which pandas, R, databases and Excel write a missing value.
MISSING = r"|nan|NaN|NA|N/A|n/a|NULL|null|#N/A|#[A-Z/0]+[!?]"


def read(table: Path, reading: Reading) -> Catalog:
    index = cache.cached([table.absolute()], f"images by {reading}", lambda path: write(table, reading, path))
    about, names, group_of = read_index(index)
    groups = [Group(*group) for group in about.pop("groups")]
    return Catalog(table, Files(table.parent, names, may_repeat=True), group_of, groups, **about)


def write(table: Path, reading: Reading, index: Path) -> None:
    names, labels, named_splits, tally, used = [], [], [], Tally(), Columns("", None, None)
    cells: dict[str, list[str]] = {}  # of all columns but the image's
    columns = functools.cache(lambda keys: reading.columns(keys, table))
    files_in = functools.cache(lambda folder: set(entries(table.parent / folder)))  # lists each folder once
    header = rows.Reading((reading.image_field,) if reading.image_field else IMAGE_COLUMNS)
    for number, row in rows.read(table, header, tally):
        place, (image, label, split) = f"{table}:{number}", columns(tuple(row))
        used = Columns(image, label or used.label, split or used.split)  # rows of JSON may differ
        name = text(row[image], place).replace("\\", "/")
        folder, file = os.path.split(name)
        if file not in files_in(folder):
            raise InputError(
                f"{place}: there is no file {table.parent / name}. A path starts at the table's folder."
                if name
                else f'{place}: "{image}" is empty'
            )
        names.append(name)
        labels.append(class_name(text(row[label], place)) if label else None)
        named_splits.append(split_in(split, row[split], place) if split and split != image else "train")
        for key, value in row.items():
            if key != image and (key or value):
                cells.setdefault(key, []).append(sys.intern(str(value)))

    unused = [key for key in cells if key not in used]
    # In JSON, only the held-out rows may have a certain key, so a missing key counts as an empty cell.
    doubts = reading.doubts(
        table, used, unused, lambda key: cells[key] + [""] * (len(cells[key]) < len(names))
    )
    of_folder = splits_of_folders(set(map(os.path.dirname, names)))
    found: Iterable[str | None] = named_splits
    if used.split == used.image:
        found = (of_folder[os.path.dirname(name)] for name in names)
    elif not (used.split or reading.split_field) and {"val", "test"}.intersection(of_folder.values()):
        doubts.append(split_doubt(table, "the folders of the paths", used.image))
    groups = dict[Group, int]()
    group_of = [groups.setdefault(Group(*pair), len(groups)) for pair in zip(found, labels, strict=True)]

    notes = [line.strip() for line in tally.describe(table.name)[1:]]
    if unused:
        notes.append(f"Columns of {table.name} that are not used: {', '.join(map(repr, unused))}.")
    listed, suffixes = set(map(os.path.normpath, names)), image_suffixes()
    if repeats := len(names) - len(listed):
        notes.append(f"Rows of {table.name} that name an image that an earlier row has: {repeats:,}.")
    beside = {
        os.path.normpath(os.path.join(folder, file)) for folder in of_folder for file in files_in(folder)
    }
    others = sorted(name for name in beside - listed if name.lower().endswith(suffixes))
    if others := [name for name in others if listing.visible(Path(name))]:
        notes.append(f"Images beside those of {table.name} that it does not list: {some(others)}.")
    about = {"groups": list(groups), "has_split_column": bool(used.split), "notes": notes, "doubts": doubts}
    write_index(index, about, list(map(os.fsencode, names)), group_of)


def entries(folder: Path) -> Iterable[str]:
    return os.listdir(folder) if folder.is_dir() else ()


def splits_of_folders(folders: set[str]) -> dict[str, str | None]:
    """Each folder's split. A prefix that all paths share, such as /home/dev/, names no split."""
    parts = {folder: Path(folder).parts for folder in folders}
    common = len(os.path.commonprefix(list(parts.values())))
    paths = {folder: Path(*(part for part in parts[folder][common:] if part != "/")) for folder in folders}
    named = splits.of_folders(list(paths.values()))
    return {folder: named[path] for folder, path in paths.items()}


def text(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: expected one path and one label, and found a {type(value).__name__}")
    return "" if value is None else str(value).strip()


def class_name(cell: str) -> str | None:
    """The label in a cell. Many tools write 1 and 2 as 1.0 and 2.0 once the column lacks a value."""
    if re.fullmatch(MISSING, cell):
        return None
    is_float = re.fullmatch(r"\d+(\.\d+|(\.\d+)?[eE]\+\d\d?)", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else cell
