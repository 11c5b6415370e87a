"""The images task: a small convolutional network, on a folder of class folders or scikit-learn's digits."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from multinode.errors import InputError
from multinode.formats import listing, sources
from multinode.formats.image_folders import Images, read_folders
from multinode.tasks import Task, flag
from multinode.tasks.loading import overridden

HELD_OUT = 5  # every fifth image validates, unless the data has a split for that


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
    val_data: Path | None = flag(None, "a folder of class folders to validate on")
    image_size: int = flag(32, "a folder's images are cropped and scaled to a square this wide", at_least=4)
    width: int = flag(32, "channels of the first layer", at_least=1)

    def prepare(self) -> None:
        self.datasets()  # decodes the images, so that a broken one shows now and not in an hour

    def datasets(self) -> tuple[Pictures, Pictures]:
        pixels, labels, held_out = self.all_images.pixels, self.all_images.labels, self.all_images.held_out
        numbers = np.arange(len(labels))
        validates = numbers >= len(labels) - held_out if held_out else numbers % HELD_OUT == 0
        return Pictures(pixels, labels, ~validates), Pictures(pixels, labels, validates)

    @functools.cached_property
    def all_images(self) -> Images:
        if self.data:
            return read_folders(self.data, self.val_data, self.image_size)
        if self.val_data:
            raise InputError("--val_data needs --data: the digits bring their own")
        return read_digits()

    def classes(self) -> list[str] | None:
        return None if overridden(self, "datasets") else self.all_images.classes

    def data_files(self) -> list[Path]:
        return self.all_images.files if self.classes() else []

    def describe(self, model: Any, dry_run: bool) -> list[str]:
        if not (self.data and self.classes()):
            return []
        classes, used = self.all_images.classes, set(self.all_images.files)
        names = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else ".")
        lines = [f"{len(used):,} images of {len(classes):,} classes: {names}"]
        found = [
            file for folder in (self.data, self.val_data) if folder for file in listing.find_files(folder)
        ]
        if others := [file for file in found if file not in used]:
            lines.append(f"  Leaving out {sources.listed(others)}: no image, or in a split that is not used.")
        return lines

    def reads_differently(self, stored: dict[str, Any]) -> str | None:
        if not (self.data and self.classes()) or not stored.get("legacy_data", True):
            return None
        if self.all_images.held_out:
            return "the run knew no splits"
        for file in self.all_images.files:
            with Image.open(file) as image:
                if image.has_transparency_data or image.mode in ("I", "F"):
                    return f"the run gave {file} no background, or did not scale its values"
        return None

    def build_model(self) -> nn.Module:
        def block(before: int, after: int) -> nn.Module:
            # GroupNorm, because BatchNorm would make the curve depend on how the batch is split.
            return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(1, after), nn.ReLU())

        width, classes = self.width, len(self.all_images.classes)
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


def read_digits() -> Images:
    """UCI's handwritten digits, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    try:
        from sklearn.datasets import load_digits  # slow to import, and a folder does not need it
    except ModuleNotFoundError:
        raise InputError("the digits come with scikit-learn: pip install scikit-learn") from None

    digits = load_digits()
    pixels = (digits.images * 255 / 16).astype(np.uint8)[..., None].repeat(3, axis=-1)
    return Images(pixels, digits.target.tolist(), list("0123456789"), [], 0)
