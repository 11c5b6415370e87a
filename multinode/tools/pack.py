"""multinode pack: copy many small images into a few large files, which a shared file system serves better."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from multinode.errors import InputError, need
from multinode.files import flush, writing
from multinode.formats import images, sources
from multinode.formats.images import decoding
from multinode.formats.images.catalog import Columns, Images

READERS = 16  # threads, since on a shared file system most of the time goes into waiting for each file
READ_AHEAD = 256  # images
BATCH_BYTES = 2**27  # of an Arrow record batch; opening a shard reads the header of each


def main(data: Path, out: Path, image_field: str | None, label_field: str | None, shard_mb: float) -> None:
    datasets = need("datasets", "multinode pack")
    if shard_mb <= 0:
        raise InputError("--shard_mb must be more than 0")
    if any(out.iterdir()) if out.is_dir() else out.exists():
        raise InputError(f"{out} exists already. Choose another folder.")
    catalog = images.find(data, Columns(image_field, label_field))
    splits = {name: split for name in ("train", "val", "test") if len(split := catalog.split(name))}
    if not splits:
        raise InputError(f"{data} has no images in its splits")
    classes = next(iter(splits.values())).classes
    splits = {name: split.with_classes(classes) for name, split in splits.items()}
    label = datasets.ClassLabel(names=classes) if classes else datasets.Value("null")
    schema = datasets.Features(image=datasets.Image(), label=label).arrow_schema

    # A job must never train on a part of the images, so the folder gets its name only once it is whole.
    place = out.resolve()
    partial = place.with_name(f".{place.name}.{os.getpid()}.partial")
    try:
        with writing(out):
            partial.mkdir(parents=True)
            for name, split in splits.items():
                write_shards(rows_of(split, name), schema, partial / name, int(shard_mb * 2**20))
            partial.replace(place)
    finally:
        shutil.rmtree(partial, ignore_errors=True)

    packed = sum(map(len, splits.values()))
    print(
        f"Packed {packed:,} images of {len(classes):,} classes. To train on them: --task=images --data={out}"
    )
    if catalog.others:
        print(f"Left out {sources.listed(list(catalog.others))}: no image.")
    if beside := len(catalog.store) - packed:
        print(f"Left out {beside:,} images that lie beside the splits.")


def rows_of(split: Images, name: str) -> Iterator[dict[str, Any]]:
    """In their order and with their bytes unchanged, so that a run has the same curve on the copy."""

    def row(index: int) -> dict[str, Any]:
        try:
            data = decoding.read(split, index)
        except decoding.Broken as problem:
            tqdm.write(f"Warning: {problem}.")
            data = b""  # it keeps its place, and is broken in the copy too
        image = {"bytes": data, "path": split.store.name(split.numbers[index])}
        return {"image": image, "label": int(split.labels[index]) if split.labels[index] >= 0 else None}

    with ThreadPoolExecutor(READERS) as pool:
        for start in tqdm(
            range(0, len(split), READ_AHEAD), name, unit_scale=READ_AHEAD, unit=" images", disable=None
        ):
            yield from pool.map(row, range(start, min(start + READ_AHEAD, len(split))))


def write_shards(rows: Iterator[dict[str, Any]], schema: Any, prefix: Path, shard_bytes: int) -> None:
    pyarrow = need("pyarrow", "multinode pack")

    def next_batch() -> list[dict[str, Any]]:
        taken, size = [], 0
        while size < min(BATCH_BYTES, shard_bytes) and (row := next(rows, None)):
            taken.append(row)
            size += len(row["image"]["bytes"])
        return taken

    batch, number = next_batch(), 0
    while batch:
        path = prefix.with_name(f"{prefix.name}-{number:05d}.arrow")
        with path.open("wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
            while batch and file.tell() < shard_bytes:
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
                batch = next_batch()
        flush(path)
        number += 1
