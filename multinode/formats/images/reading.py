"""How images are to be read, and what a table's columns are for. Tables of paths and shards share this."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from multinode.errors import InputError
from multinode.formats import splits

# The column names that we look for, in this order.
IMAGE_COLUMNS = ("image", "img", "path", "image_path", "filepath", "file_name", "filename", "file")
LABEL_COLUMNS = ("label", "class", "cls", "labels", "category")
NO_SPLIT = "none"  # as the value of --split_field
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
FEW = 5  # a column with more different values than this holds no splits


class Columns(NamedTuple):
    image: str
    label: str | None
    split: str | None


class Reading(NamedTuple):
    """The values of the flags that say how to read images."""

    image_field: str | None = None
    label_field: str | None = None
    split_field: str | None = None
    class_folder: str | None = None
    legacy_images: bool = False

    def columns(self, names: Collection[str], file: Path) -> Columns:
        def pick(given: str | None, usual: tuple[str, ...]) -> str | None:
            spelt = {plain(name): name for name in names}
            found = (spelt[name] for name in ([plain(given)] if given else usual) if name in spelt)
            return given if given in names else next(found, None)

        image, label = pick(self.image_field, IMAGE_COLUMNS), pick(self.label_field, LABEL_COLUMNS)
        if not image or (self.label_field and not label):
            flag = "--label_field" if image else "--image_field"
            raise InputError(f"{file} has the columns {', '.join(names)}. Name one of them with {flag}.")
        split = None if self.split_field == NO_SPLIT else pick(self.split_field, ("split",))
        return Columns(image, label, split)

    def doubts(
        self, file: Path, used: Columns, unused: list[str], cells: Callable[[str], Iterable[Any]]
    ) -> list[str]:
        """A sentence for each unused column that may be meant as the label or as the split."""
        found = []
        for name in unused:
            is_rival = used.label and not self.label_field and plain(name) in LABEL_COLUMNS
            if is_rival and not alike(cells(str(used.label)), cells(name)):
                found.append(
                    f'{file} has labels in "{used.label}" and others in "{name}". '
                    "Name the column to learn with --label_field."
                )
            elif not (used.split or self.split_field) and may_hold_splits(name, cells(name)):
                found.append(split_doubt(file, f'the column "{name}"', name))
        return found


def plain(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def alike(labels: Iterable[Any], others: Iterable[Any]) -> bool:
    """Whether two columns have the same classes under other names, as 0 and 1 beside cat and dog."""
    pairs = set(zip(labels, others, strict=False))
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def may_hold_splits(column: str, cells: Iterable[Any]) -> bool:
    values = set()
    for cell in cells:
        values.add(str(cell).strip().lower())
        if len(values) > FEW:
            return False
    is_switch = splits.mentioned(column) and not values.isdisjoint(TRUTH)
    is_named = re.search("split|partition|held.?out|hold.?out", column.lower())
    return len(values) > 1 and bool(is_switch or is_named or any(map(splits.mentioned, values)))


def split_doubt(file: Path, what: str, column: str) -> str:
    return (
        f'In {file}, {what} may say which images are held out. To obey that, pass --split_field="{column}". '
        f"To ignore it, pass --split_field={NO_SPLIT}."
    )


def split_in(column: str, cell: Any, place: str) -> str:
    """A cell has a split's name, or it is true or false under a header such as is_valid."""
    word = "" if cell is None else str(cell).strip()
    if (named := splits.mentioned(column)) and word.lower() in TRUTH:
        return named if TRUTH[word.lower()] else "val" if named == "train" else "train"
    if word.lower() not in splits.SPLIT_OF_WORD:
        raise InputError(
            f'{place}: the split is "{word}". Expected train, val or test. To ignore the column "{column}", '
            f"pass --split_field={NO_SPLIT}."
        )
    return splits.SPLIT_OF_WORD[word.lower()]
