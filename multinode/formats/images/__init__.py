"""Labelled images, from class folders, a table of paths, or shards. None is decoded until it is needed."""

from pathlib import Path

import numpy as np

from multinode.errors import InputError
from multinode.formats import sources
from multinode.formats.images import folders, shards, tables
from multinode.formats.images.catalog import Catalog, Columns, Images


def find(data: Path, columns: Columns) -> Catalog:
    """All images that the path names."""
    if data.is_dir():
        catalog = folders.read(data)
        files = [file for file in catalog.others if file.suffix.lower() in shards.BUILDERS]
        if len(files) > len(catalog.store):
            catalog = shards.read(files, data, columns)
    elif not data.exists():
        raise InputError(f"--data: {data} does not exist")
    elif shards.is_shard(data):
        catalog = shards.read([data], data.parent, columns)
    elif sources.kind(data) == "rows":
        catalog = tables.read(data, columns)
    else:
        raise InputError(f"--data: {data} is no folder, no table of paths, and no Parquet, Arrow or tar file")
    if not len(catalog.store):
        found = [file for file in catalog.others if sources.kind(file) == "rows"]
        raise InputError(f"--data: {data} has no images" + (f". Is {found[0]} meant?" if found else ""))
    return catalog


def divide(catalog: Catalog, val_catalog: Catalog | None) -> tuple[Images, Images]:
    """The training split, and the split to validate on, which is empty if there is none."""
    train = catalog.split("train")
    if not len(train):
        raise InputError(f"--data: {catalog.path} has no split to train on")
    refuse_unlabelled(train)
    if len(train.classes) < 2:
        raise InputError(f"--data: {catalog.path} needs images of two or more classes")
    if "train" in train.classes and {"val", "valid", "validation", "test"}.intersection(train.classes):
        raise InputError(
            f"--data: {catalog.path} holds splits and other folders. "
            f"Pass {catalog.path / 'train'} and --val_data."
        )

    source = val_catalog or catalog
    val, test = source.split("val"), source.split("test")
    if not len(val) and (test.labels >= 0).any():  # a competition's test split has no labels
        val = test
    if not len(val) and val_catalog:
        val = val_catalog.split("train" if len(val_catalog.split("train")) else "test")
    refuse_unlabelled(val)
    return train, val.with_classes(train.classes)


def refuse_unlabelled(images: Images) -> None:
    if len(missing := np.flatnonzero(images.labels < 0)):
        raise InputError(
            f"{images.where(missing[0])} has no label. An image needs a class folder, as in "
            "FOLDER/CLASS/IMAGE, or a label in its row, whose column --label_field can name."
        )
