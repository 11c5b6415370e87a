"""Read the rows of JSON Lines, JSON, CSV, Parquet and Arrow files, and account for each."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from multinode.errors import InputError
from multinode.formats import sources, spreadsheets, text_files
from multinode.formats.tally import Tally
from multinode.packages import need

T = TypeVar("T")
Columns = dict[str, Any]
Row = tuple[int, Columns]  # the number is the row's line, or its position in a binary file
Names = tuple[str, ...]
BLANK = "the row is empty"


class Reading(NamedTuple):
    """How a task wants its rows read."""

    names: Names  # the columns that the task knows, beginning with the one that holds the text
    quotes: bool | None = None
    max_skipped: float | None = None


class Unusable(Exception):
    """A row cannot be trained on. Rows are counted by this message, so it must not name the row."""


class Blank(Unusable):
    """An empty row. Skipping it loses nothing, so a file may have any number of them, as WikiText does."""


class Refused(Unusable):
    """The row is good, but cannot be trained on whole. It stops the job, unless --max_skipped is given."""


def read(file: Path, reading: Reading, tally: Tally) -> Iterator[Row]:
    suffix = sources.suffix(file)
    if suffix in (".parquet", ".arrow", ".feather"):
        return table_rows(file)
    if suffix in (".csv", ".tsv"):
        return spreadsheets.read(file, reading.names, reading.quotes, tally)
    return array_rows(file) if is_array(file) else json_lines(file, text_files.lines(file))


def is_array(file: Path) -> bool:
    return next(text_files.blocks(file), "").lstrip().startswith("[")


def usable(
    file: Path,
    rows: Iterable[Row],
    reading: Reading,
    tally: Tally,
    convert: Callable[[int, Columns], tuple[T, Names]],
) -> Iterator[T]:
    """Yield what `convert` makes of each row, and count the rows that it cannot use.

    `convert` returns a value and the names of the columns that it has used, or it raises Unusable.
    """
    keys: Names = ()
    used: Names = ()
    renamed, alike, good, skipped, blank, first = None, 0, 0, 0, 0, ""

    def count_unused() -> None:
        """Count the unused columns once for a run of similar rows, which is faster than for each row."""
        for name in (name for name in renamed or keys if name not in used and alike):
            tally.unused[name] = tally.unused.get(name, 0) + alike

    for number, columns in rows:
        if tuple(columns) != keys:
            count_unused()
            keys, renamed, alike = tuple(columns), known_spelling(tuple(columns), reading.names), 0
        if renamed:
            columns = dict(zip(renamed, columns.values(), strict=True))
        try:
            value, names = convert(number, columns)
        except Unusable as reason:
            if isinstance(reason, Refused) and reading.max_skipped is None:
                raise InputError(
                    f"{file}:{number}: {reason}. To leave such rows out, pass the share that may go, as in "
                    "--max_skipped=0.1."
                ) from None
            tally.skip(str(reason), f"{file.name}:{number}")
            if isinstance(reason, Blank):
                blank += 1
            else:
                skipped, first = skipped + 1, first or f"{file}:{number}: {reason}"
            continue
        if names != used:
            count_unused()
            used, alike = names, 0
        alike, good = alike + 1, good + 1
        yield value

    count_unused()
    tally.rows += good + skipped + blank
    refuse_many(skipped, good + skipped, first, reading.max_skipped)


def refuse_many(skipped: int, total: int, first: str, share: float | None) -> None:
    # By default a tenth of the rows may be skipped, or up to five rows of a small file.
    most = max(total / 10, min(5, total / 4)) if share is None else share * total
    if skipped > most:
        allow = f" To train on the others, pass --max_skipped={-(-100 * skipped // total) / 100:g}."
        raise InputError(
            f"{first}. In all, {skipped:,} of this file's {total:,} rows cannot be used."
            + (allow if skipped < total else "")
        )


def known_spelling(keys: Names, names: Names) -> Names | None:
    """The keys with "Text" spelt as "text", and so on. None if they need no change."""
    missing = {name.lower(): name for name in names if name not in keys}
    spelt = tuple(missing.pop(key.strip().lower(), key) for key in keys)
    return spelt if spelt != keys else None


def text_of(columns: Columns, name: str) -> str:
    value = columns.get(name)
    if isinstance(value, str) and value:
        return whole_characters(value, name)
    if name not in columns:
        found = ", ".join(itertools.islice(columns, 12)) or "no columns"
        raise Unusable(f'expected text in "{name}". It has {found}; --text_field names another column')
    if value == "" and not any(columns.values()):
        raise Blank(BLANK)
    if value in (None, ""):
        raise Unusable(f'"{name}" is {"empty" if value == "" else "null"}')
    raise Unusable(f'expected text in "{name}", which holds a value of the type {type(value).__name__}')


def whole_characters(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Unusable(f'"{name}" has half of a surrogate pair, which is no character') from None
    return text


def texts(file: Path, rows: Iterable[Row], reading: Reading, tally: Tally) -> Iterator[str]:
    """The text of each row that has one."""
    name, used = reading.names[0], reading.names[:1]

    def convert(number: int, columns: Columns) -> tuple[str, Names]:
        text = columns.get(name)
        if isinstance(text, str) and text and text.isascii():  # the usual row needs no more checks
            return text, used
        return text_of(columns, name), used

    return usable(file, rows, reading, tally, convert)


def tabular(files: list[Path], reading: Reading, tally: Tally) -> set[Path]:
    """The files to read as rows. Among many text files, a stray package.json is text too."""
    found = {file for file in files if sources.kind(file) == "rows"}
    if len(found) <= len(files) / 4:
        for file in sorted(found):
            if sources.suffix(file) in (".json", ".csv", ".tsv") and not has_known_column(file, reading):
                tally.note("Tables among text files that lack the column, and are read as text", file.name)
                found.remove(file)
    return found


def has_known_column(file: Path, reading: Reading) -> bool:
    try:
        _, columns = next(read(file, reading, Tally()), (0, {}))
    except InputError:
        return False
    return not {key.lower() for key in columns}.isdisjoint(name.lower() for name in reading.names)


def json_lines(file: Path, text: Iterable[str]) -> Iterator[Row]:
    decode = json.JSONDecoder().raw_decode  # faster than json.loads() on short lines
    for number, line in enumerate(text, 1):
        try:
            if line := line.strip():
                value, end = decode(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
                yield json_row(file, number, value)
        except json.JSONDecodeError as error:
            raise InputError(f"{file}:{number}: {error.msg}. JSON Lines has one object per line.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{file}:{number}: nested too deeply, or a number is too long") from None


def json_row(file: Path, number: int, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{file}:{number}: expected an object such as {{"text": "some text"}}')
    return number, value


def array_rows(file: Path) -> Iterator[Row]:
    """Parse a JSON array item by item, so that line numbers are known and memory stays bounded."""
    blocks, decoder, gap = text_files.blocks(file), json.JSONDecoder(), re.compile(r"[\s,]*")
    text = next(blocks)
    counted, end, number = 0, text.index("[") + 1, 1
    while True:
        start = gap.match(text, end).end()  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, start), start
        if text.startswith("]", start):
            if text[start + 1 :].strip() or any(block.strip() for block in blocks):
                raise InputError(f"{file}:{number}: expected one JSON array, or one object on each line")
            return
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # The item may be valid, and merely continue in the next block of the file.
            cut_off = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if not (cut_off and (more := next(blocks, ""))):
                number += text.count("\n", start, error.pos)
                raise InputError(f"{file}:{number}: not a JSON array: {error.msg}") from None
            text, counted, end = text[start:] + more, 0, 0
        except (RecursionError, ValueError):
            raise InputError(f"{file}:{number}: nested too deeply, or a number is too long") from None
        else:
            yield json_row(file, number, value)


def table_rows(file: Path, groups: range | None = None) -> Iterator[Row]:
    """`groups` chooses among the row groups of a Parquet file."""
    arrow, parquet = need("pyarrow", str(file)), need("pyarrow.parquet", str(file))
    first = 1
    try:
        if text_files.compressed(file):  # these formats need to seek
            with text_files.unpacked(file) as opened:
                source = arrow.BufferReader(opened.read())
        else:
            source = arrow.OSFile(str(file))
        if sources.suffix(file) == ".parquet":
            table = parquet.ParquetFile(source)
            before = range(groups.start if groups else 0)
            first += sum(table.metadata.row_group(group).num_rows for group in before)
            chosen = groups or range(table.num_row_groups)
            # One group at a time, since pyarrow holds on to all that one call has read.
            batches: Any = (batch for n in chosen for batch in table.iter_batches(1024, row_groups=[n]))
        elif source.read_at(6, 0) == b"ARROW1":
            table = arrow.ipc.open_file(source)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:  # the streaming format, which `datasets` writes
            source.seek(0)
            batches = arrow.ipc.open_stream(source)
        for batch in batches:
            yield from enumerate(batch.to_pylist(), first)
            first += len(batch)
    except (OSError, EOFError, arrow.ArrowException) as error:
        raise InputError(f"cannot read {file}: {error}. In a git clone, run `git lfs pull` first.") from None
