"""What the gpt and hf tasks share: the flags that name their data, and how several sources are mixed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from multinode.formats import sources
from multinode.tasks import Task, flag


class TextTask(Task):
    data: str | None = flag(
        None,
        "a file, a glob, a folder or a Hub dataset, or several with weights, as in a.jsonl:3,b/:1; by "
        "default Python's source",
    )
    val_data: str | None = flag(None, "the same, to validate on; by default the data's own split, or its end")
    text_field: str | None = flag(None, "the column to train on; by default `text`")

    perplexity = True

    def __post_init__(self) -> None:
        self.data, self.val_data = sources.absolute(self.data), sources.absolute(self.val_data)  # type: ignore[assignment]

    def samples_in_files(self, files: list[Path], name: str, hold_out: bool) -> tuple[Any, Any]:
        """The samples of these files. With `hold_out`, the last ones are returned apart."""
        raise NotImplementedError

    def find_sources(self) -> list[sources.Source]:
        return sources.resolve(self.data)

    def prepare(self) -> None:
        for source in self.find_sources():
            if self.val_data:
                source = source._replace(val=[], left_out=source.left_out + source.val)
            if words := source.describe():
                print(words, flush=True)
        self.datasets()  # converts what needs it, so that a bad row shows now

    def datasets(self) -> tuple[Any, Any]:
        from torch.utils.data import ConcatDataset

        from multinode.data import Mixture

        val_data, read = self.val_data, self.samples_in_files
        training, validation, found = [], [], self.find_sources()
        for source in found:
            first, last = read(source.train, source.name, hold_out=not (source.val or val_data))
            training.append(first)
            if not val_data:
                validation.append(read(source.val, source.name, False)[0] if source.val else last)
        if val_data:
            for source in sources.resolve(val_data):
                validation.append(read(source.val or source.train, source.name, False)[0])
        train: Any
        val: Any
        train, val = (sets[0] if len(sets) == 1 else ConcatDataset(sets) for sets in (training, validation))
        weights = [source.weight for source in found if source.weight]
        return Mixture(training, weights) if len(weights) > 1 else train, val
