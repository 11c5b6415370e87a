"""multinode pack: copy many small images into a few large files, which a shared file system serves better."""

import contextlib
import glob
import itertools
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from multinode.checkpoint.lock import Lock
from multinode.errors import InputError
from multinode.files import all_may_read, exiting_on_signals, flush, writing
from multinode.formats import images
from multinode.formats.images import decoding, division
from multinode.formats.images.catalog import Images
from multinode.formats.images.reading import Reading
from multinode.packages import need

READERS = 16  # threads, since on a shared file system most of the time goes into waiting for each file
READ_AHEAD = 256  # images
BATCH_BYTES = 2**27  # the size of an Arrow record batch; large, since opening a shard reads each header


@exiting_on_signals()
def main(
    data: Path, out: Path, image_field: str | None, label_field: str | None, shard_mb: float, **flags: Any
) -> None:
    datasets = need("datasets", "multinode pack")
    if shard_mb <= 0:
        raise InputError("--shard_mb must be more than 0")
    if any(out.iterdir()) if out.is_dir() else out.exists():
        raise InputError(f"{out} exists already. Choose another folder.")
    catalog = images.find(data, reading := Reading(image_field, label_field, **flags))
    images.refuse_idle_flags(reading, [catalog])
    division.refuse_doubts(catalog, None, catalog.split("train"))
    splits = {name: split for name in ("train", "val", "test") if len(split := catalog.split(name))}
    if not splits:
        raise InputError(f"{data} has no images in its splits")
    _, first, times = np.unique(catalog.store.identities, return_index=True, return_counts=True)
    if times.max() > 1:
        raise InputError(
            f"{data} has {catalog.whole().where(first[times.argmax()])} more than once. Packed, one copy "
            "could validate while another is trained on. Keep one of them."
        )
    classes = next(iter(splits.values())).classes
    splits = {name: split.with_classes(classes) for name, split in splits.items()}
    label = datasets.ClassLabel(names=classes) if classes else datasets.Value("null")
    schema = datasets.Features(image=datasets.Image(), label=label).arrow_schema

    place, empty = out.resolve(), 0
    with writing(out), hidden_beside(place) as hidden:
        (folder := hidden / "shards").mkdir()
        for name, split in splits.items():
            empty += write_shards(rows_of(split, name), schema, folder / name, int(shard_mb * 2**20))
        packed = sum(map(len, splits.values()))
        if empty > packed / 2:
            raise InputError(f"{empty:,} of the {packed:,} images in {data} are empty or cannot be read")
        files = (catalog.store.file(number) for number in range(len(catalog.store)))
        if not (public := all_may_read(itertools.chain([data], files), place)):
            for path in (folder, *folder.iterdir()):
                path.chmod(path.stat().st_mode & ~0o077)
        if place.exists():  # an empty folder, which the user may have closed to others
            folder.chmod(folder.stat().st_mode & (place.stat().st_mode | ~0o077))
        folder.replace(place)  # a job must never train on a part of the images, so the name comes last

    print(
        f"Packed {packed:,} images of {len(classes):,} classes. To train on them: --task=images --data={out}"
    )
    for line in (*catalog.describe_others(), *catalog.notes):
        print(line)
    if len(beside := catalog.split(None)):
        print(f"Leaving out {len(beside):,} images that lie beside the splits, such as {beside.where(0)}.")
    if empty:
        print(f"{empty:,} images are empty or could not be read, and are broken in the copy too.")
    if not public:
        print("Only you can read the copy, since not everyone can read the originals.")


@contextlib.contextmanager
def hidden_beside(place: Path) -> Iterator[Path]:
    """A private folder to write into, deleted at the end. Leftovers of a killed pack are deleted first."""
    for old in place.parent.glob(f".{glob.escape(place.name)}.*.partial"):
        if old.name[len(place.name) + 2 : -len(".partial")].isdecimal() and not old.is_symlink():
            try:
                Lock(old).release()
            except InputError:
                raise InputError(f"another pack is writing {place}. Stop that, or wait for it.") from None
            shutil.rmtree(old)
    hidden = place.with_name(f".{place.name}.{os.getpid()}.partial")
    try:
        hidden.mkdir(0o700, parents=True)
        with contextlib.ExitStack() as stack:
            stack.callback(Lock(hidden).release)
            yield hidden
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def rows_of(split: Images, name: str) -> Iterator[dict[str, Any]]:
    """The images in order and with their bytes unchanged, so that the copy gives the same loss curve."""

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


def write_shards(rows: Iterator[dict[str, Any]], schema: Any, prefix: Path, shard_bytes: int) -> int:
    """Write the rows as Arrow files, and return how many of the images are empty."""
    pyarrow = need("pyarrow", "multinode pack")

    def next_batch() -> list[dict[str, Any]]:
        taken, size = [], 0
        while size < min(BATCH_BYTES, shard_bytes) and (row := next(rows, None)):
            taken.append(row)
            size += len(row["image"]["bytes"])
        return taken

    batch, number, empty = next_batch(), 0, 0
    while batch:
        path = prefix.with_name(f"{prefix.name}-{number:05d}.arrow")
        with path.open("wb") as file, pyarrow.ipc.new_stream(file, schema) as writer:
            while batch and file.tell() < shard_bytes:
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
                empty += sum(not row["image"]["bytes"] for row in batch)
                batch = next_batch()
        flush(path)
        number += 1
    return empty
