"""What the gpt and hf tasks share: the flags that name their data, and how several sources are mixed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, BinaryIO

from multinode.formats import cache, hub, rows, sources, splits, spreadsheets
from multinode.formats.sources import Source
from multinode.formats.tally import Tally, read_tally
from multinode.tasks import Task, flag
from multinode.tasks.loading import overridden


class TextTask(Task):
    data: str | None = flag(
        None,
        "a file, a glob, a folder or a Hub dataset, or several with weights, as in a.jsonl:3,b/:1; by "
        "default Python's source",
    )
    val_data: str | None = flag(None, "the same, to validate on; by default the data's own split, or its end")
    text_field: str | None = flag(None, "the column to train on; by default `text`")
    quotes: bool | None = flag(
        None, "whether quotes enclose cells; by default in CSV, and in a TSV file that is written so"
    )
    max_skipped: float | None = flag(
        None,
        "the share of a file's rows that may be skipped as unusable; by default a tenth",
        at_least=0,
        at_most=1,
    )

    perplexity = True

    def __post_init__(self) -> None:
        self.data, self.val_data = sources.absolute(self.data), sources.absolute(self.val_data)  # type: ignore[assignment]

    def row_reading(self) -> rows.Reading:
        return rows.Reading((self.text_field or "text",), self.quotes, self.max_skipped)

    def cache_key(self) -> str:
        """All that decides what write_copy() writes, besides the files."""
        raise NotImplementedError

    def write_copy(self, files: list[Path], out: BinaryIO) -> Tally:
        """Convert the files into what the task trains on, and write that to `out`."""
        raise NotImplementedError

    def samples_in_files(self, files: list[Path], name: str, hold_out: bool) -> tuple[Any, Any]:
        """The samples of these files. With `hold_out`, the last ones are returned apart."""
        raise NotImplementedError

    def cached_copy(self, files: list[Path]) -> Path:
        """The job reads only this copy, so editing the files while it runs changes nothing."""

        def write(path: Path) -> None:
            with path.open("wb") as out:
                self.write_copy(files, out).append_to(out)

        return cache.cached(files, self.cache_key(), write)

    def find_sources(self) -> list[Source]:
        """The sources of --data, without the files that --val_data names or replaces."""
        found = sources.resolve(self.data)
        taken = {file for source in self.val_sources() for file in source.train}
        for number, source in enumerate(found if taken else []):
            train = [file for file in source.train if file not in taken] or source.train
            replaced = dict.fromkeys(source.val, "--val_data validates instead")
            left_out = {file: why for file, why in (source.left_out | replaced).items() if file not in taken}
            found[number] = source._replace(train=train, val=[], left_out=left_out)
        for source in found:
            source.refuse_doubtful()
        return found

    def val_sources(self) -> list[Source]:
        """The sources of --val_data. Each has the files to validate on in its field `train`."""
        found = sources.resolve(self.val_data) if self.val_data else []
        return [source._replace(train=source.val or source.train, val=[]) for source in found]

    def file_sets(self) -> list[list[Path]]:
        """The files of each source and split."""
        every = self.find_sources() + self.val_sources()
        return [files for source in every for files in (source.train, source.val) if files]

    def cached_copies(self) -> dict[Path, str]:
        """The copies that datasets() has made, with a name for each. Token files need none."""
        recipe = self.cache_key()
        found = {cache.place(files, recipe): sources.listed(files, 1) for files in self.file_sets()}
        return {path: name for path, name in found.items() if path.exists()}

    def prepare(self) -> None:
        self.datasets()  # this converts the files, so that a bad row is reported before training

    def datasets(self) -> tuple[Any, Any]:
        from torch.utils.data import ConcatDataset

        from multinode.data import Mixture

        read, found = self.samples_in_files, self.find_sources()
        training, validation = [], []
        for source in found:
            first, last = read(source.train, source.name, hold_out=not (source.val or self.val_data))
            training.append(first)
            if not self.val_data:
                validation.append(read(source.val, source.name, False)[0] if source.val else last)
        validation += [read(source.train, source.name, False)[0] for source in self.val_sources()]
        train: Any
        val: Any
        train, val = (sets[0] if len(sets) == 1 else ConcatDataset(sets) for sets in (training, validation))
        weights = [source.weight for source in found if source.weight]
        return Mixture(training, weights) if len(weights) > 1 else train, val

    def describe(self, model: Any, dry_run: bool) -> list[str]:
        if not self.data:
            return []
        lines = [line for source in self.find_sources() for line in source.describe()]
        for source in self.val_sources():
            lines.append(f"--val_data: validating on {sources.listed(source.train)}.")
            lines += source.describe()[1:]
        for path, name in self.cached_copies().items():
            lines += read_tally(path)[0].describe(name)
        return lines

    def data_files(self) -> list[Path]:
        if not self.data and overridden(self, "datasets"):
            return []
        return list(dict.fromkeys(file for files in self.file_sets() for file in files))

    def reads_differently(self, stored: dict[str, Any]) -> str | None:
        if not self.data:
            return None
        if stored.get("legacy_data", True):
            return self.differs_from_format_1()
        for before, source in zip(sources.resolve(self.data), self.find_sources(), strict=True):
            if before.train != source.train:
                return "the files of --val_data are no longer trained on"
            if file := chosen_by_a_word(before):
                return f"a word inside the name of {file} no longer decides its split"
        for path in self.cached_copies():
            tally = read_tally(path)[0]
            for sentence, (_, place) in (tally.skipped | tally.notes).items():
                if not self.always_was(sentence):
                    return f"{place} is read in another way now ({sentence[0].lower()}{sentence[1:]})"
        return None

    def always_was(self, sentence: str) -> bool:
        """Whether the releases that wrote no data.json also read rows as this sentence of the tally says."""
        name = self.row_reading().names[0]
        return sentence in (rows.BLANK, f'"{name}" is empty', spreadsheets.SEVERAL_LINES)

    def differs_from_format_1(self) -> str | None:
        """Why a run of format 1 read these data differently, or None if it read them alike.

        Such runs trained on every file, and read most files as plain text.
        """
        source, *others = sources.resolve(self.data)
        if others or source.val or source.left_out or self.val_data:
            return "the run knew no splits, and left no file out"
        for file in source.train:
            if sources.kind(file) != "text" or file.suffix.lower() in sources.COMPRESSED:
                return f"the run did not read {file.name} by its format"
        return None


def chosen_by_a_word(source: Source) -> Path | None:
    """A file whose split would change if any word in a name could give the split, as in older runs."""
    files = [*source.train, *source.val, *(f for f, why in source.left_out.items() if "split" in why)]
    if len(files) < 2 or hub.knows(source.name):
        return None
    root = Path(os.path.commonpath(files))
    words = {file: splits.mentioned(str(file.relative_to(root))) for file in files}
    has_tables = sum(sources.kind(file) != "text" for file in files) > len(files) / 4
    if not has_tables and ("train" not in words.values() or 2 * sum(map(bool, words.values())) <= len(files)):
        return None  # a folder of source code or of stories has never had splits
    if "train" not in words.values():
        words = {
            file: (word or "train") if None in words.values() else "train" for file, word in words.items()
        }
    validating = "val" if "val" in words.values() else "test"
    train, val = set(source.train), set(source.val)
    for file, word in words.items():
        if (file in train) != (word == "train") or (file in val) != (word == validating):
            return file
    return None
