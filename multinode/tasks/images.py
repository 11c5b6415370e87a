"""The images task: a small convolutional network, on a folder of class folders or scikit-learn's digits."""

import functools
import re
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from multinode import InputError, Task, flag
from multinode.tasks import corpus
from multinode.tasks.loading import ours
from multinode.tasks.sources import SPLITS

HELD_OUT = 5  # every fifth image validates, unless the data has a split for that
BACKGROUND = (128, 128, 128)  # behind what is transparent; both black and white shapes show on it


class Pictures:
    def __init__(self, pixels: np.ndarray, labels: list[int], chosen: np.ndarray) -> None:
        self.pixels, self.labels, self.chosen = pixels, labels, np.flatnonzero(chosen)

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = torch.tensor(self.pixels[self.chosen[index]]).permute(2, 0, 1)
        return picture / 127.5 - 1, self.labels[self.chosen[index]]


class ImagesTask(Task):
    data: Path | None = flag(None, "a folder of class folders, or of train/ and val/; by default the digits")
    val_data: Path | None = flag(None, "a folder of class folders to validate on", later=True)
    legacy_data: bool = flag(
        False, "read --data as release 0.1.0 did, with no splits or background", before=True
    )
    image_size: int = flag(32, "a folder's images are cropped and scaled to a square this wide", at_least=4)
    width: int = flag(32, "channels of the first layer", at_least=1)

    validation_split = cast(np.ndarray | None, None)  # for each of the pictures, whether it validates

    def prepare(self) -> None:
        self.datasets()  # decodes the images, so that a broken one shows now and not in an hour

    def datasets(self) -> tuple[Pictures, Pictures]:
        pixels, labels = self.pictures
        validates = self.validation_split
        if validates is None or not validates.any():
            validates = np.arange(len(labels)) % HELD_OUT == 0
        return Pictures(pixels, labels, ~validates), Pictures(pixels, labels, validates)

    @functools.cached_property
    def pictures(self) -> tuple[np.ndarray, list[int]]:
        """All pixels, and their labels."""
        val_data = ours(self, "val_data")
        if self.data:
            pixels, labels, self.validation_split = read_folders(
                self.data, val_data, self.image_size, self.legacy_data
            )
            return pixels, labels
        if val_data:
            raise InputError("--val_data needs --data: the digits bring their own")
        return read_digits()

    def build_model(self) -> nn.Module:
        def block(before: int, after: int) -> nn.Module:
            # GroupNorm, because BatchNorm would make the curve depend on how the batch is split.
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(1, after), nn.ReLU())

        width, classes = self.width, max(self.pictures[1]) + 1
        layers = [block(3, width), block(width, 2 * width), nn.MaxPool2d(2), block(2 * width, 2 * width)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32 * width, classes))

    def blocks(self, model: nn.Sequential) -> list[nn.Module]:
        return [layer for layer in model if isinstance(layer, nn.Sequential)]

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        pictures, labels = batch
        return nn.functional.cross_entropy(model(pictures), labels)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        pictures, labels = batch
        return {"accuracy": (model(pictures).argmax(1) == labels).float().mean()}


def read_digits() -> tuple[np.ndarray, list[int]]:
    """UCI's handwritten digits, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    try:
        from sklearn.datasets import load_digits  # slow to import, and a folder does not need it
    except ModuleNotFoundError:
        raise InputError("the digits come with scikit-learn: pip install scikit-learn") from None

    digits = load_digits()
    return (digits.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, axis=-1), digits.target.tolist()


def split_folders(folder: Path) -> dict[str, Path]:
    """By split, if the folder holds splits and not classes."""
    inside = (
        [path for path in folder.iterdir() if path.is_dir() and corpus.visible(path)]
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
    files = [file for file in corpus.find_files(folder) if file.suffix.lower() in suffixes]
    if loose := [file for file in files if folder in (file, file.parent)]:
        raise InputError(f"--data: {loose[0]} is in no class folder. Expected FOLDER/CLASS/IMAGE.")
    if not files:
        raise InputError(f"--data: {folder} has no images")
    return {file: file.relative_to(folder).parts[0] for file in files}


def read_folders(
    data: Path, val_data: Path | None, size: int, legacy: bool
) -> tuple[np.ndarray, list[int], np.ndarray]:
    """Classes are numbered in the order of their names. All pixels go into one file, which ranks map."""
    splits = {} if legacy else split_folders(data)
    train = classes_of(splits.get("train", data))
    classes = {name: label for label, name in enumerate(dict.fromkeys(train.values()))}
    if len(classes) < 2:
        raise InputError(f"--data: {data} needs two or more class folders with images in them")
    if not legacy and "train" in classes and classes.keys() & {"val", "valid", "validation", "test"}:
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
            out.writelines(decode(file, size, legacy) for file in files)

    pixels = np.memmap(corpus.cached(files, f"images of {size} {legacy}", write), np.uint8, mode="r")
    labels = [classes[name] for name in [*train.values(), *val.values()]]
    return pixels.reshape(-1, size, size, 3), labels, np.arange(len(files)) >= len(train)


def decode(file: Path, size: int, legacy: bool) -> bytes:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            # convert() would clip these to black and white.
            if image.mode.startswith("I;16") or (image.mode == "I" and opened.format == "PPM" and not legacy):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            elif image.mode in ("I", "F") and not legacy:
                image = from_unit_range(file, np.asarray(image))
            if image.has_transparency_data and not legacy:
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
