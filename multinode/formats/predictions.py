"""A folder of predictions: Parquet files of consecutive samples, each of which is whole or absent."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from multinode.errors import InputError, need
from multinode.files import read_text, refuse_newer, replacing, writing

pa, pq = need("pyarrow", "predict"), need("pyarrow.parquet", "predict")
FORMAT = 1


class PredictionFolder:
    def __init__(self, path: Path) -> None:
        # Readers of Parquet skip the files whose names begin with an underscore or a dot.
        self.path, self.record, self.marker = path, path / "_predict.json", path / "_SUCCESS"

    def refuse_foreign(self) -> None:
        if self.path.is_file() or (not self.record.exists() and any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} exists, and is no folder of predictions. Choose another --output.")

    def read(self) -> dict[str, Any]:
        """What the parts were made from. It is empty before the first start."""
        if not self.record.exists():
            return {}
        try:
            record: dict[str, Any] = json.loads(read_text(self.record))
            refuse_newer(record["format"], FORMAT, self.record)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.record} is damaged: {error!r}. Choose another --output.") from None
        return record

    def begin(self, record: dict[str, Any]) -> None:
        with writing(self.record), replacing(self.record) as partial:
            partial.write_text(json.dumps({"format": FORMAT} | record) + "\n")
        self.marker.unlink(missing_ok=True)
        for partial in self.path.glob(".*.partial"):  # of a job that was killed
            partial.unlink()

    def file(self, part: range) -> Path:
        """Named by its first sample, so that the order of the names is that of the samples."""
        return self.path / f"part-{part.start:012}.parquet"

    def missing(self, parts: list[range]) -> list[range]:
        # NFS would remember that a file was absent, also after another node has written it.
        present = set(self.path.iterdir())
        return [part for part in parts if self.file(part) not in present]

    def write(self, part: range, tables: list[Any]) -> None:
        with writing(self.file(part)), replacing(self.file(part)) as partial:
            pq.write_table(pa.concat_tables(tables, promote_options="permissive"), partial)

    def finish(self, parts: list[range]) -> None:
        """A column with only None in one part has no type there, and readers need all parts to agree."""
        schemas = [pq.read_schema(self.file(part)) for part in parts]
        common = pa.unify_schemas(schemas, promote_options="permissive")
        for part, schema in zip(parts, schemas, strict=True):
            if schema != common:
                self.write(part, [pq.read_table(self.file(part)).cast(common)])
        with writing(self.marker):
            self.marker.touch()


def as_table(columns: dict[str, Any]) -> Any:
    return pa.table({name: as_column(values) for name, values in columns.items()})


def as_column(values: Any) -> Any:
    """Each further axis of an array becomes a level of lists, since batches may differ in its length."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        rows, length, *rest = values.shape
        entries = as_column(values.reshape(rows * length, *rest))
        return pa.ListArray.from_arrays(np.arange(rows + 1) * length, entries)
    return pa.array(values if isinstance(values, np.ndarray) else [as_lists(value) for value in values])


def as_lists(value: Any) -> Any:
    """One sample's entry, as pyarrow takes it: with no array of several axes, and no path."""
    if isinstance(value, str | Path):  # a file's name need not be UTF-8
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [as_lists(item) for item in value]
    return value[()] if isinstance(value, np.ndarray) else value  # an array of no axes becomes a number
