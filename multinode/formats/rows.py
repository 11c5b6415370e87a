"""Read the rows of JSON Lines, JSON, CSV, Parquet and Arrow files, and the text of all others."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from multinode.errors import InputError, need
from multinode.files import checked_lines
from multinode.formats import sources

PIECE = 2**20  # characters; a large text file comes in pieces of this size


class Row(NamedTuple):
    file: Path
    number: int  # of its line, or in a binary file of its row
    columns: dict[str, Any]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}:{self.number}: {problem}")

    def text(self, column: str) -> str:
        value = self.columns.get(column)
        if not isinstance(value, str):
            found = f"It has {', '.join(map(str, self.columns))}; --text_field names another column."
            raise self.error(f'expected text in "{column}". ' + ("" if column in self.columns else found))
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.error(f'"{column}" has half of a surrogate pair, which is no character') from None
        return value


@contextlib.contextmanager
def unpacked(file: Path) -> Iterator[Any]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    # Not the zstandard package, which takes a file that is cut short for a whole one.
    openers[".zst"] = lambda path, _: need("pyarrow", str(file)).input_stream(str(path), "zstd")
    try:
        with openers.get(file.suffix.lower(), open)(file, "rb") as opened:
            yield opened
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


def lines(file: Path) -> Iterator[str]:
    with unpacked(file) as opened:
        yield from checked_lines(io.TextIOWrapper(opened, "utf-8-sig", "surrogateescape"), file)


def compressed(file: Path) -> bool:
    return file.suffix.lower() in sources.COMPRESSED


def read(file: Path) -> Iterator[Row]:
    suffix = sources.suffix(file)
    if suffix in (".parquet", ".arrow", ".feather"):
        return table_rows(file)
    if suffix in (".csv", ".tsv"):
        return csv_rows(file)
    first = next((line for line in lines(file) if line.strip()), "")
    return (
        array_rows(file)
        if first.lstrip().startswith("[") and suffix == ".json"
        else json_lines(file, lines(file))
    )


def json_lines(file: Path, text: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(text, 1):
        try:
            if line.strip():
                yield json_row(file, number, json.loads(line))
        except json.JSONDecodeError as error:
            raise InputError(f"{file}:{number}: {error.msg}. JSON Lines has one object per line.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{file}:{number}: nested too deeply, or a number is too long") from None


def json_row(file: Path, number: int, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{file}:{number}: expected an object such as {{"text": "some text"}}')
    return Row(file, number, value)


def array_rows(file: Path) -> Iterator[Row]:
    """One item after another, so that each knows its line."""
    text, decoder, space = "".join(lines(file)), json.JSONDecoder(), re.compile(r"\s*,?\s*")
    end, start, number = text.index("[") + 1, 0, 1
    while True:
        before, start = start, space.match(text, end).end()  # type: ignore[union-attr]
        number += text.count("\n", before, start)
        if text.startswith("]", start) and not text[start + 1 :].strip():
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "nested too deeply")
            raise InputError(
                f"{file}:{getattr(error, 'lineno', number)}: not a JSON array: {problem}"
            ) from None
        yield json_row(file, number, value)


def csv_rows(file: Path) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    header = next((line for line in lines(file) if line.strip()), "")
    delimiter = max("\t,;" if sources.suffix(file) == ".tsv" else ",;\t", key=header.count)
    reader, names, number = csv.reader(lines(file), delimiter=delimiter, strict=True), None, 1
    try:
        for values in reader:
            if not "".join(values).strip():
                pass
            elif names is None:
                names = [name.strip() for name in values]
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise csv.Error(f"two columns are named {twice[0]}")
            elif any(values[len(names) :]) or len(values) < len([name for name in names if name]):
                raise csv.Error(f"this row has {len(values)} columns, and the header has {len(names)}")
            else:
                yield Row(file, number, dict(zip(names, values, strict=False)))
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}:{number}: {error}. The first line must name the columns, and text with a {delimiter!r} "
            "or a quote needs quotes around it."
        ) from None


def table_rows(file: Path, groups: range | None = None) -> Iterator[Row]:
    """`groups` chooses among the row groups of a Parquet file."""
    arrow, parquet = need("pyarrow", str(file)), need("pyarrow.parquet", str(file))
    number = itertools.count(1)
    try:
        if compressed(file):  # these formats need to seek
            with unpacked(file) as opened:
                source = arrow.BufferReader(opened.read())
        else:
            source = arrow.OSFile(str(file))
        if sources.suffix(file) == ".parquet":
            table = parquet.ParquetFile(source)
            before = range(groups.start if groups else 0)
            number = itertools.count(1 + sum(table.metadata.row_group(group).num_rows for group in before))
            batches = table.iter_batches(1024, row_groups=groups and list(groups))
        elif source.read_at(6, 0) == b"ARROW1":
            table = arrow.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:  # as `datasets` writes it
            source.seek(0)
            batches = arrow.ipc.open_stream(source)
        for batch in batches:
            yield from (Row(file, next(number), columns) for columns in batch.to_pylist())
    except (OSError, EOFError, arrow.ArrowException) as error:
        raise InputError(f"cannot read {file}: {error}. In a git clone, run `git lfs pull` first.") from None


def text_pieces(text: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """A file's lines in pieces, each with whether it is the last."""
    kept: list[str] = []
    size = 0
    for line in text:
        if size > PIECE:
            yield "".join(kept), False
            kept, size = [], 0
        kept.append(line)
        size += len(line)
    if kept:
        yield "".join(kept), True


def tabular(files: list[Path], column: str) -> set[Path]:
    """The files to read as rows. Among many text files, a stray package.json is text too."""
    found = {file for file in files if sources.kind(file) == "rows"}
    if len(found) <= len(files) / 4:
        for file in sorted(found):
            try:
                next(read(file), Row(file, 0, {})).text(column)
            except InputError:
                if sources.suffix(file) in (".json", ".csv", ".tsv"):
                    found.remove(file)
    return found
