"""Labelled images from class folders, a table of paths, or shards. An image is decoded only when needed."""

from dataclasses import replace
from pathlib import Path

from multinode.errors import InputError
from multinode.formats import sources
from multinode.formats.images import folders, shards, tables
from multinode.formats.images.catalog import Catalog
from multinode.formats.images.reading import NO_SPLIT, Reading


def find(data: Path, reading: Reading) -> Catalog:
    """All images that the path names."""
    if data.is_dir():
        catalog = folders.read(data, reading.class_folder)
        files = [file for file in catalog.others if file.suffix.lower() in shards.BUILDERS]
        if len(files) > len(catalog.store):
            others = [file for file in catalog.others if file.suffix.lower() not in shards.BUILDERS]
            others += map(catalog.store.file, range(len(catalog.store)))
            catalog = replace(shards.read(files, data, reading), others=others)
    elif not data.exists():
        raise InputError(f"--data: {data} does not exist")
    elif shards.is_shard(data):
        catalog = shards.read([data], data.parent, reading)
    elif sources.kind(data) == "rows":
        catalog = tables.read(data, reading)
    else:
        raise InputError(f"--data: {data} is no folder, no table of paths, and no Parquet, Arrow or tar file")
    if not len(catalog.store):
        found = [file for file in catalog.others if sources.kind(file) == "rows"]
        advice = [f"Is {found[0]} meant?"] if found else catalog.describe_others()
        raise InputError(" ".join([f"--data: {data} has no images.", *advice]))
    return catalog


def refuse_idle_flags(reading: Reading, catalogs: list[Catalog]) -> None:
    """Refuse a flag that has no effect on either --data or --val_data."""
    for name in ("image_field", "label_field", "split_field"):
        if getattr(reading, name) and not any(catalog.has_columns for catalog in catalogs):
            raise InputError(f"--{name} applies only to a table or to shards")
    if reading.class_folder and all(catalog.has_columns for catalog in catalogs):
        raise InputError("--class_folder applies only to class folders")
    if reading.split_field not in (None, NO_SPLIT) and not any(found.has_split_column for found in catalogs):
        raise InputError(f'--split_field: {catalogs[0].path} has no column "{reading.split_field}"')
