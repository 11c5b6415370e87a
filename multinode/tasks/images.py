"""The images task: a small convolutional network, on a folder of class folders or scikit-learn's digits."""

import functools
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from multinode.errors import InputError
from multinode.formats.image_folders import read_folders
from multinode.tasks import Task, flag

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
        val_data = self.val_data
        if self.data:
            pixels, labels, self.validation_split = read_folders(self.data, val_data, self.image_size)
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
