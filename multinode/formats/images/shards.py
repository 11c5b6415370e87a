"""Large files that hold many images each: Arrow, Parquet and WebDataset's tar. `datasets` reads them.

Training takes the images in any order, which only Arrow allows. So `datasets` converts the others once.
"""

import bisect
import glob
import itertools
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from multinode.errors import InputError
from multinode.files import cache_folder
from multinode.formats import cache, splits
from multinode.formats.images.catalog import Catalog, Group
from multinode.formats.images.folders import image_suffixes
from multinode.formats.images.reading import NO_SPLIT, Columns, Reading, split_in
from multinode.packages import need

# These are the names of the formats' builders in `datasets`.
BUILDERS = {".arrow": None, ".parquet": "parquet", ".tar": "webdataset"}
# These are the suffixes of a tar file's members that `datasets` reads as text.
TEXT_MEMBERS = ("cls", "cls2", "index", "inx", "id", "txt", "text")
MOST_MEMBERS = 64  # different suffixes in a tar file; more than this means that its names have extra dots


class Shard(NamedTuple):
    file: Path
    table: Any  # an Arrow table, mapped into memory
    classes: dict[str, list[str]]  # for each column whose numbers have names
    names: list[str]  # of all columns
    used: Columns
    pictures: list[str]  # the columns that may hold the image; each row fills one of them

    def cells(self, name: str | None) -> Iterator[Any]:
        """A column's values. They are all None if the column is missing, nested or binary."""
        kind = self.table[name].type if name in self.table.column_names else None
        if kind is None or kind.num_fields or "binary" in str(kind):
            return itertools.repeat(None, len(self.table))
        values = (value for chunk in self.table[name].chunks for value in chunk.to_pylist())
        classes = dict(enumerate(self.classes.get(str(name), [])))
        # `datasets` marks a missing label with -1.
        return map(classes.get, values) if classes else values


class Shards:
    """A store of Arrow tables."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = shards
        self.starts = [0, *itertools.accumulate(len(shard.table) for shard in shards)]
        self.identities = np.concatenate(
            [np.arange(len(shard.table)) ^ hash(shard.file.resolve()) for shard in shards]
        )

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, number: int) -> tuple[Shard, int]:
        place = bisect.bisect_right(self.starts, number) - 1
        return self.shards[place], int(number) - self.starts[place]

    def name(self, number: int) -> str:
        shard, row = self.locate(number)
        if "__key__" in shard.table.column_names:
            return str(shard.table["__key__"][row].as_py())
        image = shard.table[shard.used.image][row]
        path = image["path"].as_py() if image.is_valid and image.type.num_fields and "path" in image else None
        return path or f"{shard.file.name}:{row}"

    def file(self, number: int) -> Path:
        return self.locate(number)[0].file

    def read(self, number: int) -> bytes:
        shard, row = self.locate(number)
        found = next(filter(None, (shard.table[name][row].as_py() for name in shard.pictures)), None)
        return (found["bytes"] if isinstance(found, dict) else found) or b""


def is_shard(file: Path) -> bool:
    """Whether the file holds the images themselves. A Parquet file may list only their paths."""
    if file.suffix.lower() != ".parquet":
        return file.suffix.lower() in BUILDERS
    try:
        schema = need("pyarrow.parquet", str(file)).read_schema(file)
    except ValueError:
        return True  # reading it will say what is wrong
    return any("binary" in str(kind) for kind in schema.types)


def read(files: list[Path], root: Path, reading: Reading) -> Catalog:
    split_of = splits.of_files(files, root)
    doubts = [
        f"{file} may be meant to be held out. Move it to a folder val/."
        for file in splits.doubtful(files, root)
    ]
    # Splits in the file names win over a column of splits, unless --split_field names that column.
    by_file = not reading.split_field and (reading.legacy_images or len(set(split_of.values())) > 1)
    shards = [load(file, reading._replace(split_field=NO_SPLIT) if by_file else reading) for file in files]
    labelled = [shard for shard in shards if any(cell is not None for cell in shard.cells(shard.used.label))]
    first = (labelled or shards)[0]
    classes = first.classes.get(str(first.used.label), [])
    for shard in labelled:
        if (shard.used.label, shard.classes.get(str(shard.used.label), [])) != (first.used.label, classes):
            raise InputError(f"{shard.file} has another column of labels or other classes than {first.file}")

    groups, group_of = dict[Group, int](), []
    for shard in shards:
        file, (_, label, column) = shard.file, shard.used
        known = dict[tuple[Any, Any], int]()
        for row, pair in enumerate(zip(shard.cells(column), shard.cells(label), strict=True), 1):
            if pair not in known:
                split = split_in(column, pair[0], f"{file}:{row}") if column else split_of[file]
                name = pair[1] if classes else class_name(pair[1], f"{file}:{row}")
                known[pair] = groups.setdefault(Group(split, name), len(groups))
            group_of.append(known[pair])

    def training_cells(name: str) -> Iterator[Any]:
        return (cell for shard in shards if split_of[shard.file] == "train" for cell in shard.cells(name))

    names = (name for shard in shards for name in shard.names if name not in (*shard.used, *shard.pictures))
    unused = [name for name in dict.fromkeys(names) if name not in ("__key__", "__url__")]
    return Catalog(
        root,
        Shards(shards),
        np.array(group_of, np.int32),
        list(groups),
        classes=classes,
        has_split_column=any(shard.used.split for shard in shards),
        notes=[f"Columns of the shards that are not used: {', '.join(map(repr, unused))}."] if unused else [],
        doubts=doubts + reading.doubts(first.file, first.used, unused, training_cells),
    )


def class_name(value: Any, place: str) -> str | None:
    if value in (None, "") or value != value:  # only NaN differs from itself
        return None
    # pandas turns whole numbers into floats once a label is missing.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str):
        raise InputError(f"{place}: a label must be a name or a whole number, and this is {value}")
    return str(value).strip()


def load(file: Path, reading: Reading) -> Shard:
    datasets, is_tar = need("datasets", str(file)), file.suffix.lower() == ".tar"
    try:
        members = members_of(file) if is_tar and not reading.legacy_images else []
        arrow_files = converted(datasets, file, members) if BUILDERS[file.suffix.lower()] else [str(file)]
        part = datasets.concatenate_datasets([datasets.Dataset.from_file(name) for name in arrow_files])
    except (OSError, ValueError, tarfile.TarError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"cannot read {file}: {error.__cause__ or error}") from None
    table, features = part.data.table, part.features
    binary = [field.name for field in table.schema if holds_bytes(field.type)]
    pictures = [name for name in binary if isinstance(features[name], datasets.Image)] or binary
    # WebDataset makes a column for each file suffix, so 1.jpg and 2.png end up in different columns.
    filled = sum(np.asarray(table[name].is_valid(), int) for name in pictures)
    is_one = not reading.image_field and (len(pictures) == 1 or (is_tar and pictures and np.max(filled) < 2))
    names = list(dict.fromkeys([*members, *features]))
    used = (reading._replace(image_field=pictures[0]) if is_one else reading).columns(names, file)
    if used.image not in binary:
        raise InputError(
            f'"{used.image}" in {file} holds no images. For a table of paths, name the file itself.'
        )
    if used.label and (
        used.label not in features or table[used.label].type.num_fields or used.label in binary
    ):
        raise InputError(f'{file}: a label must be a name or a whole number, and "{used.label}" has neither')
    classes = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    return Shard(file, table, classes, names, used, pictures if is_one else [used.image])


def holds_bytes(kind: Any) -> bool:
    """Whether an Arrow type holds bytes, either directly or in a struct's field `bytes`."""
    if str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return not kind.num_fields and "binary" in str(kind)


def members_of(file: Path) -> list[str]:
    """The suffixes of a tar file's members. `datasets` would look only at those of the first five samples."""

    def write(path: Path) -> None:
        with tarfile.open(file) as tar:
            names = (os.path.basename(member.name) for member in tar if member.isfile())
            found = dict.fromkeys(name.partition(".")[2] for name in names if name.find(".") > 0)
        path.write_text(json.dumps(list(found)))

    members: list[str] = json.loads(cache.cached([file.absolute()], "suffixes", write).read_text())
    if not 0 < len(members) <= MOST_MEMBERS:
        raise ValueError("a WebDataset has members such as 1.jpg and 1.cls, with no other dot in their names")
    return members


def converted(datasets: Any, file: Path, members: list[str]) -> list[str]:
    """Convert a Parquet or tar file to Arrow files, and return their paths.

    The paths are cached, since `datasets` would have every rank take a lock on the shared file system.
    """

    def write(path: Path) -> None:
        folder = cache_folder() / f"datasets_{os.getuid()}"
        folder.mkdir(0o700, exist_ok=True)  # the data may be private
        # Otherwise `datasets` would report the load to a server, and wait for its answer.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        options = {"data_files": glob.escape(str(file)), "split": "train", "cache_dir": str(folder)}
        if members:
            spelt = [name for member in members for name in (member, member.lower())]
            kinds = {
                name: datasets.Image() for name in spelt if f".{name}".lower().endswith(image_suffixes())
            }
            texts = [name for name in spelt if name.rpartition(".")[2].lower() in TEXT_MEMBERS]
            kinds |= {name: datasets.Value("string") for name in (*texts, "__key__")}
            options["features"] = datasets.Features(kinds)
        made = datasets.load_dataset(BUILDERS[file.suffix.lower()], **options)
        path.write_text(json.dumps([arrow["filename"] for arrow in made.cache_files]))

    kept = cache.cached([file.absolute()], "as Arrow" + "".join(members), write)
    if not all(map(os.path.exists, json.loads(kept.read_text()))):  # the cache has been cleaned
        cache.store(kept, write)
    return list(json.loads(kept.read_text()))
