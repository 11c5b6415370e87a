"""Datasets that decode an image when it is asked for, and what they do with a broken one."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from multinode.console import say
from multinode.data.batches import LeftOut
from multinode.data.sampler import evenly_spread
from multinode.errors import InputError
from multinode.formats.images import decoding
from multinode.formats.images.catalog import Images
from multinode.tasks.images.transforms import Transform

BROKEN = -100  # in place of a label; cross_entropy() ignores it
TRIED = 100  # how many images are checked before training, and the most tries to replace a broken one


class Pictures:
    """The dataset for validating and predicting. A broken image counts in no score."""

    def __init__(
        self, images: Images, scale: decoding.Scale, transform: Transform, left_out_files: Sequence[str] = ()
    ) -> None:
        self.images, self.scale, self.transform = images, scale, transform
        self.left_out_files = left_out_files  # sentences, which `multinode predict` prints
        self.ids = Lookup(images.store.name, images.numbers)
        self.warned: set[str] = set()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            return self.sample(index)
        except decoding.Broken as problem:
            self.warn(f"{problem}. It is left out.")
            return LeftOut((self.transform(Image.new("RGB", (8, 8))), BROKEN))

    def sample(self, index: int) -> tuple[Tensor, int]:
        return self.transform(decoding.load(self.images, index, self.scale)), int(self.images.labels[index])

    def warn(self, words: str) -> None:
        if words not in self.warned:
            self.warned.add(words)
            say(f"Warning: {words}")


class Training(Pictures):
    """Another image takes the place of a broken one, so that all batches are full."""

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        for _ in range(TRIED):
            try:
                return self.sample(index)
            except decoding.Broken as problem:
                self.warn(f"{problem}. Another image takes its place.")
                index = random.randrange(len(self))  # seeded for this sample, so the same on any rank
        raise InputError(f"{TRIED} images in a row could not be read. Are the data still there?")


@dataclass
class Lookup(Sequence[Any]):
    """A list whose items are made when they are asked for."""

    item: Any
    keys: Any

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        return self.item(self.keys[index])


def files_of(train: Images, val: Images) -> Sequence[Path]:
    """The file of each training image, and then of each validation image."""

    def file(place: int) -> Path:
        images, index = (train, place) if place < len(train) else (val, place - len(train))
        return images.store.file(images.numbers[index])

    return Lookup(file, range(len(train) + len(val)))


def refuse_many_broken(images: Images, scale: decoding.Scale, share: float = 0.1) -> None:
    """A few broken images are usual, but more than this share mean that something else is wrong."""
    chosen, problems = evenly_spread(len(images), TRIED), []
    for index in chosen:
        try:
            decoding.load(images, index, scale)
        except decoding.Broken as problem:
            if isinstance(problem, decoding.Unclear) and not scale.legacy:
                raise InputError(f"{problem}.") from None
            problems.append(problem)
    if len(problems) > share * len(chosen):
        raise InputError(f"{problems[0]}. Of {len(chosen)} images that were tried, {len(problems)} failed.")
