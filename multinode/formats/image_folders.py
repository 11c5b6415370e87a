"""Folders of images, one for each class."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from multinode.errors import InputError
from multinode.formats import cache, listing
from multinode.formats.splits import SPLITS

BACKGROUND = (128, 128, 128)  # behind what is transparent; both black and white shapes show on it


class Images(NamedTuple):
    pixels: np.ndarray
    labels: list[int]
    classes: list[str]  # in the order of their labels
    files: list[Path]
    held_out: int  # so many of the last images are the validation split


def split_folders(folder: Path) -> dict[str, Path]:
    """By split, if the folder holds splits and not classes."""
    inside = (
        [path for path in folder.iterdir() if path.is_dir() and listing.visible(path)]
        if folder.is_dir()
        else []
    )
    names = {
        path: [s for s, words in SPLITS.items() if re.fullmatch(words, path.name.lower())] for path in inside
    }
    # "train" may be a class, so folders count as splits only if all have the names of splits.
    return {found[0]: path for path, found in names.items()} if all(names.values()) else {}


def classes_of(folder: Path) -> dict[Path, str]:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [file for file in listing.find_files(folder) if file.suffix.lower() in suffixes]
    if loose := [file for file in files if folder in (file, file.parent)]:
        raise InputError(f"--data: {loose[0]} is in no class folder. Expected FOLDER/CLASS/IMAGE.")
    if not files:
        raise InputError(f"--data: {folder} has no images")
    return {file: file.relative_to(folder).parts[0] for file in files}


def read_folders(data: Path, val_data: Path | None, size: int) -> Images:
    """Classes are numbered in the order of their names. All pixels go into one file, which ranks map."""
    splits = split_folders(data)
    train = classes_of(splits.get("train", data))
    classes = {name: label for label, name in enumerate(dict.fromkeys(train.values()))}
    if len(classes) < 2:
        raise InputError(f"--data: {data} needs two or more class folders with images in them")
    if "train" in classes and classes.keys() & {"val", "valid", "validation", "test"}:
        raise InputError(
            f"--data: {data} holds splits and other folders. Pass {data / 'train'} and --val_data."
        )
    splits = split_folders(val_data) if val_data else splits
    folder = splits.get("val") or splits.get("test") or val_data
    val = classes_of(folder) if folder else {}
    if strangers := [file for file, name in val.items() if name not in classes]:
        raise InputError(f"{strangers[0]} is of the class {val[strangers[0]]}, which the training data lacks")
    files = [*train, *val]

    def write(path: Path) -> None:
        with path.open("wb") as out:
            out.writelines(decode(file, size) for file in files)

    pixels = np.memmap(cache.cached(files, f"images of {size}", write), np.uint8, mode="r")
    labels = [classes[name] for name in [*train.values(), *val.values()]]
    return Images(pixels.reshape(-1, size, size, 3), labels, list(classes), files, len(val))


def decode(file: Path, size: int) -> bytes:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            # convert() would clip these to black and white.
            if image.mode.startswith("I;16") or (image.mode == "I" and opened.format == "PPM"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F"):
                image = from_unit_range(file, np.asarray(image))
            if image.has_transparency_data:
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA")
                )
            return ImageOps.fit(image.convert("RGB"), (size, size)).tobytes()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image: {error}") from None


def from_unit_range(file: Path, values: np.ndarray) -> Image.Image:
    if values.dtype.kind != "f" or not (values.min() >= 0 and values.max() <= 1):
        raise InputError(
            f"{file} has {values.dtype.name} values from {values.min():g} to {values.max():g}, so it is "
            "unclear which is white. Save it with 8 or 16 bits, or as floats from 0 to 1."
        )
    return Image.fromarray((values * 255).round().astype(np.uint8))
