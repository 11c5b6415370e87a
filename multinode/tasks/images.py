"""The images task: a small convolutional network, on a folder of class folders or scikit-learn's digits."""

import functools
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from multinode import InputError, Task, flag
from multinode.tasks import corpus

HELD_OUT = 5  # every fifth image validates


class Pictures:
    def __init__(self, pixels: np.ndarray, labels: list[int], validation: bool) -> None:
        self.pixels, self.labels = pixels, labels
        self.chosen = np.flatnonzero((np.arange(len(labels)) % HELD_OUT == 0) == validation)

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = torch.tensor(self.pixels[self.chosen[index]]).permute(2, 0, 1)
        return picture / 127.5 - 1, self.labels[self.chosen[index]]


class ImagesTask(Task):
    data: Path | None = flag(None, "a folder with one folder of images for each class; else the digits")
    image_size: int = flag(32, "a folder's images are cropped and scaled to a square this wide", at_least=4)
    width: int = flag(32, "channels of the first layer", at_least=1)

    def prepare(self) -> None:
        self.datasets()  # decodes the images, so that a broken one shows now and not in an hour

    def datasets(self) -> tuple[Pictures, Pictures]:
        pixels, labels = self.pictures
        return Pictures(pixels, labels, validation=False), Pictures(pixels, labels, validation=True)

    @functools.cached_property
    def pictures(self) -> tuple[np.ndarray, list[int]]:
        return read_folder(self.data, self.image_size) if self.data else read_digits()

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


def read_folder(folder: Path, size: int) -> tuple[np.ndarray, list[int]]:
    """Classes are numbered in the order of their names. All pixels go into one file, which ranks map."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = [file for file in corpus.find_files(folder) if file.suffix.lower() in suffixes]
    if loose := [file for file in files if folder in (file, file.parent)]:
        raise InputError(f"--data: {loose[0]} is in no class folder. Expected FOLDER/CLASS/IMAGE.")
    names = [file.relative_to(folder).parts[0] for file in files]
    classes = {name: label for label, name in enumerate(dict.fromkeys(names))}
    if len(classes) < 2:
        raise InputError(f"--data: {folder} needs two or more class folders with images in them")
    if "train" in classes and classes.keys() & {"val", "valid", "test"}:
        raise InputError(f"--data: {folder} holds splits, not classes. Pass {folder / 'train'}.")

    def write(path: Path) -> None:
        with path.open("wb") as out:
            out.writelines(decode(file, size) for file in files)

    pixels = np.memmap(corpus.cached(files, f"images of {size}", write), np.uint8, mode="r")
    return pixels.reshape(-1, size, size, 3), [classes[name] for name in names]


def decode(file: Path, size: int) -> bytes:
    try:
        with Image.open(file) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # convert() would clip it to white
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return ImageOps.fit(image.convert("RGB"), (size, size)).tobytes()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} is not a readable image: {error}") from None
