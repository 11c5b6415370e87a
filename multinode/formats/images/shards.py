"""Large files that hold many images each: Arrow, Parquet and WebDataset's tar. `datasets` reads them.

Training takes the images in any order, which only Arrow allows. So `datasets` converts the others once.
"""

import bisect
import itertools
import json
import os
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from multinode.errors import InputError, need
from multinode.files import cache_folder
from multinode.formats import cache, splits
from multinode.formats.images.catalog import Catalog, Columns, Group

BUILDERS = {".arrow": None, ".parquet": "parquet", ".tar": "webdataset"}  # their names in `datasets`


class Shards:
    """A store of Arrow tables, which are mapped into memory."""

    def __init__(self, files: list[Path], tables: list[Any], column: str) -> None:
        self.files, self.tables, self.column = files, tables, column
        self.starts = [0, *itertools.accumulate(map(len, tables))]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, number: int) -> tuple[int, int]:
        shard = bisect.bisect_right(self.starts, number) - 1
        return shard, int(number) - self.starts[shard]

    def name(self, number: int) -> str:
        shard, row = self.locate(number)
        table = self.tables[shard]
        if "__key__" in table.column_names:
            return str(table["__key__"][row].as_py())
        image = table[self.column][row]
        path = image["path"].as_py() if image.is_valid and image.type.num_fields else None
        return path or f"{self.files[shard].name}:{row}"

    def file(self, number: int) -> Path:
        return self.files[self.locate(number)[0]]

    def read(self, number: int) -> bytes:
        shard, row = self.locate(number)
        image = self.tables[shard][self.column][row].as_py()
        return (image["bytes"] if isinstance(image, dict) else image) or b""


def is_shard(file: Path) -> bool:
    """A Parquet file may also be a table of paths."""
    if file.suffix.lower() != ".parquet":
        return file.suffix.lower() in BUILDERS
    try:
        schema = need("pyarrow.parquet", str(file)).read_schema(file)
    except ValueError:
        return True  # reading it will say what is wrong
    return any("binary" in str(kind) for kind in schema.types)


def read(files: list[Path], root: Path, columns: Columns) -> Catalog:
    datasets = need("datasets", str(files[0]))
    if doubtful := splits.doubtful(files, root):
        raise InputError(f"--data: {doubtful[0]} may be meant to be held out. Move it to a folder val/.")
    split_of = splits.of_files(files, root)
    parts = [load(datasets, file) for file in files]
    features = parts[0].features
    for file, part in zip(files, parts, strict=True):
        if part.features != features:
            raise InputError(f"{file} has other columns or classes than {files[0]}")
    # WebDataset names a column by its files' suffix.
    pictures = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
    only = pictures[0] if len(pictures) == 1 else None
    image, label = columns._replace(image=columns.image or only).among(features, files[0])
    if "binary" not in str(features[image]()):
        raise InputError(
            f'"{image}" in {files[0]} holds no images. For a table of paths, name the file itself.'
        )
    classes = getattr(features.get(label), "names", [])

    groups, group_of = dict[Group, int](), []
    for file, part in zip(files, parts, strict=True):
        for value in part.data[label].to_pylist() if label else [None] * len(part):
            group = Group(split_of[file], class_name(value, classes, file))
            group_of.append(groups.setdefault(group, len(groups)))
    store = Shards(files, [part.data.table for part in parts], image)
    return Catalog(root, store, np.array(group_of, np.int32), list(groups), classes=classes)


def class_name(value: Any, classes: list[str], file: Path) -> str | None:
    if value in (None, "") or (classes and value == -1):  # `datasets` marks a missing label with -1
        return None
    if not isinstance(value, int | str):
        raise InputError(f"{file}: a label must be a name or a whole number, and one is {str(value)[:80]}")
    return classes[int(value)] if classes else str(value).strip()


def load(datasets: Any, file: Path) -> Any:
    try:
        arrow_files = converted(datasets, file) if BUILDERS[file.suffix.lower()] else [str(file)]
        return datasets.concatenate_datasets([datasets.Dataset.from_file(name) for name in arrow_files])
    except (OSError, ValueError, tarfile.TarError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"cannot read {file}: {error.__cause__ or error}") from None


def converted(datasets: Any, file: Path) -> list[str]:
    """The answer is kept, since `datasets` would have every rank take a lock on the shared file system."""

    def write(path: Path) -> None:
        folder = cache_folder() / f"datasets_{os.getuid()}"
        folder.mkdir(0o700, exist_ok=True)  # the data may be private
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would report to a server, and wait for it
        builder = BUILDERS[file.suffix.lower()]
        made = datasets.load_dataset(builder, data_files=str(file), split="train", cache_dir=str(folder))
        path.write_text(json.dumps([arrow["filename"] for arrow in made.cache_files]))

    kept = cache.cached([file.absolute()], "as Arrow", write)
    if not all(map(os.path.exists, json.loads(kept.read_text()))):  # the cache has been cleaned
        cache.store(kept, write)
    return list(json.loads(kept.read_text()))
