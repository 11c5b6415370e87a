"""Which images there are, with their splits and classes.

All that grows with the number of images is in numpy arrays. A forked loader worker shares those, whereas it
would slowly copy a list, since reading a Python object changes its reference count.
"""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from multinode.errors import InputError

# The names that a column is looked for under, in this order.
IMAGE_COLUMNS = ("image", "img", "path", "image_path", "filepath", "file_name", "filename", "file")
LABEL_COLUMNS = ("label", "class", "cls", "labels", "category")


class Columns(NamedTuple):
    """As the user has named them."""

    image: str | None = None
    label: str | None = None

    def among(self, names: Collection[str], file: Path) -> tuple[str, str | None]:
        """The column with the image, and the one with the label if there is one."""
        spelt = {plain(name): name for name in names}

        def pick(given: str | None, usual: tuple[str, ...]) -> str | None:
            return next((spelt[name] for name in ([plain(given)] if given else usual) if name in spelt), None)

        image, label = pick(self.image, IMAGE_COLUMNS), pick(self.label, LABEL_COLUMNS)
        if not image or (self.label and not label):
            flag = "--label_field" if image else "--image_field"
            raise InputError(f"{file} has the columns {', '.join(names)}. Name one of them with {flag}.")
        return image, label


def plain(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


class Store(Protocol):
    """Encoded images, by their numbers."""

    def __len__(self) -> int: ...

    def name(self, number: int) -> str:
        """Its path inside the data, or its key."""

    def file(self, number: int) -> Path:
        """The file that holds it."""

    def read(self, number: int) -> bytes: ...


@dataclass(frozen=True)
class Files:
    """A store with a file for each image."""

    root: Path
    names: np.ndarray  # of bytes

    def __len__(self) -> int:
        return len(self.names)

    def name(self, number: int) -> str:
        return self.names[number].decode(errors="backslashreplace")

    def file(self, number: int) -> Path:
        return self.root / os.fsdecode(self.names[number])

    def read(self, number: int) -> bytes:
        return self.file(number).read_bytes()


@dataclass(frozen=True)
class Images:
    """Some of a store's images."""

    store: Store
    numbers: np.ndarray
    labels: np.ndarray  # places among the classes, or -1 for none
    classes: list[str]

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """For a message."""
        name, file = self.store.name(self.numbers[index]), self.store.file(self.numbers[index])
        return str(file) if isinstance(self.store, Files) else f"{name} in {file}"

    def take(self, chosen: np.ndarray) -> "Images":
        return replace(self, numbers=self.numbers[chosen], labels=self.labels[chosen])

    def with_classes(self, classes: list[str]) -> "Images":
        """The same images, labelled by the training data's classes."""
        labels = places([*self.classes, None], classes)[self.labels]  # -1 takes the last, and stays -1
        if len(strangers := np.flatnonzero((labels < 0) & (self.labels >= 0))):
            name = self.classes[self.labels[strangers[0]]]
            raise InputError(
                f"{self.where(strangers[0])} is of the class {name}, which the training data lacks"
            )
        return replace(self, labels=labels, classes=classes)


class Group(NamedTuple):
    split: str | None  # None for images that lie beside the splits
    label: str | None


@dataclass(frozen=True)
class Catalog:
    """Images come in groups, such as those of one folder, that share a split and a class."""

    path: Path
    store: Store
    group_of: np.ndarray  # for each image, a place among the groups
    groups: list[Group]
    others: Sequence[Path] = ()  # files that hold no images
    classes: Sequence[str] = ()  # if the data name them; otherwise they are a split's labels, sorted
    has_columns: bool = True  # class folders have none

    def split(self, name: str | None) -> Images:
        inside = np.array([group.split == name for group in self.groups])
        numbers = np.flatnonzero(inside[self.group_of])
        found = {group.label for group in self.groups if group.split == name and group.label is not None}
        classes = list(self.classes) or sorted(found)
        # Rows with the labels 0 to 10 keep those numbers. Folders are sorted as text, as torchvision does.
        if not self.classes and self.has_columns and all(map(str.isdecimal, classes)):
            classes.sort(key=int)
        labels = places((group.label for group in self.groups), classes)[self.group_of[numbers]]
        return Images(self.store, numbers, labels, classes)

    def whole(self) -> Images:
        """All splits, with no labels."""
        return Images(self.store, np.arange(len(self.store)), np.full(len(self.store), -1), [])


def places(names: Iterable[str | None], classes: list[str]) -> np.ndarray:
    place: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
    return np.array([place.get(name, -1) for name in names], np.int32)


def write_index(path: Path, about: dict[str, Any], names: list[bytes], group_of: list[int]) -> None:
    """Keep a list of files in a form that is read at once."""
    with path.open("wb") as file:
        file.write(json.dumps(about).encode() + b"\n")
        np.save(file, np.array(names, bytes))
        np.save(file, np.array(group_of, np.int32))


def read_index(path: Path) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        return json.loads(file.readline()), np.load(file), np.load(file)
