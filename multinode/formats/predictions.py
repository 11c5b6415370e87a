"""A folder of predictions: Parquet files of consecutive samples, each of which is whole or absent."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from multinode.errors import InputError
from multinode.files import read_text, refuse_newer, replacing, writing
from multinode.packages import need

pa, pq = need("pyarrow", "predict"), need("pyarrow.parquet", "predict")
FORMAT = 1
LEFT_OUT = b"left_out"  # in a part's metadata: the samples that could not be read


class PredictionFolder:
    def __init__(self, path: Path) -> None:
        # Readers of Parquet skip the files whose names begin with an underscore or a dot.
        self.path, self.record, self.marker = path, path / "_predict.json", path / "_SUCCESS"

    def refuse_foreign(self) -> None:
        if self.path.is_file() or (not self.record.exists() and any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} exists, and is no folder of predictions. Choose another --output.")

    def read(self) -> dict[str, Any]:
        """The record of the weights and data that the parts came from. It is empty at the first start."""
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
        for partial in self.path.glob(".*.partial"):  # a job that was killed leaves these behind
            partial.unlink()

    def file(self, part: range) -> Path:
        """A part is named after its first sample, so that sorting the names sorts the samples."""
        return self.path / f"part-{part.start:012}.parquet"

    def finished(self, parts: list[range]) -> dict[range, list[int]]:
        """The parts that are whole, each with the samples that it has left out."""
        # We list the folder, since NFS may still report a single file as absent after another node has
        # written it.
        present, found = set(self.path.iterdir()), {}
        for part in (part for part in parts if self.file(part) in present):
            with contextlib.suppress(pa.ArrowInvalid):  # a copy of the folder may have been cut short
                footer = pq.read_metadata(self.file(part))
                if footer.num_rows == len(part):
                    found[part] = left_out_of(footer)
        return found

    def write(self, part: range, tables: list[Any], left_out: list[int]) -> None:
        table = pa.concat_tables(tables, promote_options="permissive")
        with writing(self.file(part)), replacing(self.file(part)) as partial:
            pq.write_table(table.replace_schema_metadata({LEFT_OUT: json.dumps(left_out)}), partial)

    def unify(self, parts: list[range]) -> list[int]:
        """Give all parts the same types, and return the samples that they have left out.

        A column with only None in one part has no type there, and readers need all parts to agree.
        """
        schemas = [pq.read_schema(self.file(part)) for part in parts]
        common = pa.unify_schemas(schemas, promote_options="permissive")
        left_out = list(map(left_out_of, schemas))
        for part, schema, own in zip(parts, schemas, left_out, strict=True):
            if schema != common:
                self.write(part, [pq.read_table(self.file(part)).cast(common)], own)
        return [index for own in left_out for index in own]

    def finish(self) -> None:
        with writing(self.marker):
            self.marker.touch()


def left_out_of(footer: Any) -> list[int]:
    return list(json.loads((footer.metadata or {}).get(LEFT_OUT, "[]")))


def as_table(columns: dict[str, Any]) -> Any:
    return pa.table({name: as_column(values) for name, values in columns.items()})


def as_column(values: Any) -> Any:
    """An Arrow column. An array's inner axes become lists, since their lengths may vary by batch."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        rows, length, *rest = values.shape
        entries = as_column(values.reshape(rows * length, *rest))
        return pa.ListArray.from_arrays(np.arange(rows + 1) * length, entries)
    return pa.array(values if isinstance(values, np.ndarray) else [as_lists(value) for value in values])


def as_lists(value: Any) -> Any:
    """Convert one sample's value for pyarrow, which takes neither paths nor arrays of several axes."""
    if isinstance(value, str | Path):  # a file's name need not be UTF-8
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {name: as_lists(item) for name, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return [as_lists(item) for item in value]
    return value[()] if isinstance(value, np.ndarray) else value  # an array of no axes becomes a number
