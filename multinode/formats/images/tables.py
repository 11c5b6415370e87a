"""A table with a row for each image: its path, and perhaps its label and its split."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.formats import cache, rows
from multinode.formats.images.catalog import (
    IMAGE_COLUMNS,
    Catalog,
    Columns,
    Files,
    Group,
    read_index,
    write_index,
)
from multinode.formats.splits import SPLIT_OF_WORD
from multinode.formats.tally import Tally

MISSING = r"|nan|NaN|NA|N/A|n/a|NULL|null|#N/A|#[A-Z/0]+[!?]"  # as pandas, R, databases and Excel write it


def read(table: Path, columns: Columns) -> Catalog:
    index = cache.cached([table.absolute()], f"images by {columns}", lambda path: write(table, columns, path))
    about, names, group_of = read_index(index)
    return Catalog(table, Files(table.parent, names), group_of, [Group(*group) for group in about["groups"]])


def write(table: Path, columns: Columns, index: Path) -> None:
    names, group_of, groups = [], [], dict[Group, int]()
    among = functools.cache(lambda keys: columns.among(keys, table))
    files_in = functools.cache(lambda folder: set(entries(table.parent / folder)))  # one request a folder
    reading = rows.Reading((columns.image,) if columns.image else IMAGE_COLUMNS)
    for number, row in rows.read(table, reading, Tally()):
        place, (image, label) = f"{table}:{number}", among(tuple(row))
        name = text(row[image], place).replace("\\", "/")
        folder, file = os.path.split(name)
        if file not in files_in(folder):
            raise InputError(
                f"{place}: there is no file {table.parent / name}. A path starts at the table's folder."
                if name
                else f'{place}: "{image}" is empty'
            )
        group = Group(split_of(row, place), class_name(text(row[label], place)) if label else None)
        names.append(os.fsencode(name))
        group_of.append(groups.setdefault(group, len(groups)))
    write_index(index, {"groups": list(groups)}, names, group_of)


def entries(folder: Path) -> Iterable[str]:
    return os.listdir(folder) if folder.is_dir() else ()


def text(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{place}: expected one path and one label, and found a {type(value).__name__}")
    return "" if value is None else str(value).strip()


def class_name(cell: str) -> str | None:
    """A column of whole numbers turns into 1.0, 2.0 and NaN once a value is missing from it."""
    if re.fullmatch(MISSING, cell):
        return None
    is_float = re.fullmatch(r"\d+(\.\d+|(\.\d+)?[eE]\+\d\d?)", cell)
    return str(int(float(cell))) if is_float and float(cell).is_integer() else cell


def split_of(row: dict[str, Any], place: str) -> str:
    word = next((text(row[key], place) for key in row if key.lower() == "split"), "train")
    if word.lower() not in SPLIT_OF_WORD:
        raise InputError(f'{place}: the split is "{word}". Expected train, val or test.')
    return SPLIT_OF_WORD[word.lower()]
