"""Which images there are, with their splits and classes.

Whatever grows with the number of images is kept in numpy arrays, which a forked loader worker shares with its
parent. It would slowly copy a list, since reading a Python object changes the object's reference count.
"""

import functools
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from multinode.errors import InputError


class Store(Protocol):
    """Encoded images, by their numbers."""

    def __len__(self) -> int: ...

    def name(self, number: int) -> str:
        """The image's path inside the data, or its key in a shard."""

    def file(self, number: int) -> Path:
        """The file that holds the image."""

    def read(self, number: int) -> bytes: ...

    @property
    def identities(self) -> np.ndarray:
        """A number for each image. Within a process, an image has the same one in every store."""


@dataclass(frozen=True)
class Files:
    """A store with a file for each image."""

    root: Path
    names: np.ndarray  # of bytes
    may_repeat: bool = False  # a table may list the same path twice

    def __len__(self) -> int:
        return len(self.names)

    def name(self, number: int) -> str:
        return self.names[number].decode(errors="backslashreplace")

    def file(self, number: int) -> Path:
        return self.root / os.fsdecode(self.names[number])

    def read(self, number: int) -> bytes:
        return self.file(number).read_bytes()

    @functools.cached_property
    def identities(self) -> np.ndarray:
        root = os.fsencode(self.root)
        real = functools.cache(lambda folder: os.path.realpath(os.path.join(root, folder)))
        paths = (name.rpartition(b"/") for name in self.names)
        return np.fromiter((hash((real(folder), file)) for folder, _, file in paths), np.int64, len(self))


@dataclass(frozen=True)
class Images:
    """Some of a store's images."""

    store: Store
    numbers: np.ndarray
    labels: np.ndarray  # indices into `classes`, or -1 for an image with no label
    classes: list[str]

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        """Where the image is stored, in words for a message."""
        name, file = self.store.name(self.numbers[index]), self.store.file(self.numbers[index])
        return str(file) if isinstance(self.store, Files) else f"{name} in {file}"

    def identities(self, store: Store) -> np.ndarray:
        """Numbers by which these images can be compared with images of `store`.

        Within one store, the images' own numbers usually suffice, and cost nothing to compute.
        """
        if store is self.store and not (isinstance(store, Files) and store.may_repeat):
            return self.numbers
        return self.store.identities[self.numbers]

    def among(self, others: "Images") -> np.ndarray:
        """For each image, whether the others have it too."""
        return np.isin(self.identities(others.store), others.identities(self.store))

    def take(self, chosen: np.ndarray) -> "Images":
        return replace(self, numbers=self.numbers[chosen], labels=self.labels[chosen])

    def with_classes(self, classes: list[str]) -> "Images":
        """The same images, labelled by the training data's classes."""
        # A label of -1 picks the None at the end, and so stays -1.
        labels = places([*self.classes, None], classes)[self.labels]
        if len(strangers := np.flatnonzero((labels < 0) & (self.labels >= 0))):
            name = self.classes[self.labels[strangers[0]]]
            raise InputError(
                f"{self.where(strangers[0])} is of the class {name}, which the training data lacks"
            )
        return replace(self, labels=labels, classes=classes)


class Group(NamedTuple):
    split: str | None  # None for images that are in no split
    label: str | None
    folder: str = ""  # the folders of the path, kept if we had to guess which of them is the class


@dataclass(frozen=True)
class Catalog:
    """Images come in groups, such as those of one folder, that share a split and a class."""

    path: Path
    store: Store
    group_of: np.ndarray  # for each image, an index into `groups`
    groups: list[Group]
    others: Sequence[Path] = ()  # files that hold no images
    classes: Sequence[str] = ()  # empty unless the data name them; a split's sorted labels are used then
    has_columns: bool = True  # class folders have none
    has_split_column: bool = False
    notes: Sequence[str] = ()  # sentences to print with the plan
    doubts: Sequence[str] = ()  # other ways to read the data, each with the flag that decides

    def split(self, name: str | None) -> Images:
        inside = np.array([group.split == name for group in self.groups])
        return self.gather(np.flatnonzero(inside[self.group_of]))

    def groups_of(self, numbers: np.ndarray) -> list[Group]:
        return [self.groups[place] for place in np.flatnonzero(np.bincount(self.group_of[numbers]))]

    def gather(self, numbers: np.ndarray) -> Images:
        found = {group.label for group in self.groups_of(numbers) if group.label is not None}
        classes = list(self.classes) or sorted(found)
        # Rows with the labels 0 to 10 keep those numbers. Folders are sorted as text, as torchvision does.
        if not self.classes and self.has_columns and all(map(str.isdecimal, classes)):
            classes.sort(key=int)
        labels = places((group.label for group in self.groups), classes)[self.group_of[numbers]]
        return Images(self.store, numbers, labels, classes)

    def whole(self) -> Images:
        """All splits, with no labels."""
        return Images(self.store, np.arange(len(self.store)), np.full(len(self.store), -1), [])

    def describe_others(self) -> list[str]:
        lines = []
        for suffix in sorted({file.suffix.lower() for file in self.others}):
            names = [file.name for file in self.others if file.suffix.lower() == suffix]
            files = f"{len(names):,} {suffix or 'other'} file{'s' * (len(names) > 1)}"
            lines.append(f"Leaving out {files}, not read as images: {some(names)}.")
        return lines


def some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def places(names: Iterable[str | None], classes: list[str]) -> np.ndarray:
    place: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
    return np.array([place.get(name, -1) for name in names], np.int32)


def write_index(path: Path, about: dict[str, Any], names: list[bytes], group_of: list[int]) -> None:
    """Write a list of files in a form that is fast to load."""
    with path.open("wb") as file:
        file.write(json.dumps(about).encode() + b"\n")
        np.save(file, np.array(names, bytes))
        np.save(file, np.array(group_of, np.int32))


def read_index(path: Path) -> tuple[dict[str, Any], np.ndarray, np.ndarray]:
    with path.open("rb") as file:
        return json.loads(file.readline()), np.load(file), np.load(file)
