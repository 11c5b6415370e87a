"""The rows of CSV and TSV files, as spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.formats import sources, text_files
from multinode.formats.tally import Tally

ABOVE_HEADER = 30  # the most lines that may come before the header
NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')
SEVERAL_LINES = "Rows in which a cell in quotes goes on over several lines"


def read(file: Path, names: Collection[str], quotes: bool | None, tally: Tally) -> Iterator[Any]:
    """Yield each row with its line number. The header is the line that has one of the `names`."""
    csv.field_size_limit(2**31 - 1)
    above, delimiter = find_header(file, names)
    if quotes is None and delimiter == "\t" and quotes_are_text(file, above):
        quotes = False
        tally.note("Files whose quotes enclose no cells and are read as text (see --quotes)", file.name)
    text = text_files.lines(file)
    for number, line in enumerate(itertools.islice(text, above), 1):
        if line.replace(delimiter, "").strip():
            tally.note("Lines above the header, which are left out", f"{file.name}:{number}")

    first = next(text, "")
    if spaced := delimiter != "\t" and f"{delimiter} " in QUOTED_CELL.sub('""', first):
        tally.note("Files with a space after each delimiter, which is left out", file.name)
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    text, end = itertools.chain([first], text), above
    reader = csv.reader(text, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    try:
        header = next(reader, [])
        columns, end = [name.strip() for name in header], above + reader.line_num
        if twice := [name for name in columns if name and columns.count(name) > 1]:
            raise InputError(f"{file}:{above + 1}: two columns are named {twice[0]}")
        named = len(list(filter(None, columns)))
        for cells in reader:
            number, filled = end + 1, "".join(cells).strip()
            if len(cells) != len(columns) and filled and (len(cells) < named or any(cells[len(columns) :])):
                raise csv.Error(f"this row has {len(cells)} columns, and the header has {len(columns)}")
            if (end := above + reader.line_num) > number:
                tally.note(SEVERAL_LINES, f"{file.name}:{number}")
            if cells == header and named > 1:
                tally.note("Repeated headers, which are left out", f"{file.name}:{number}")
            elif filled:
                yield number, dict(zip(columns, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{file}:{end + 1}: {error}. A line must name the columns, and text with the delimiter or a "
            "quote needs quotes around it. If every quote in this file is text, pass --quotes=false."
        ) from None


def find_header(file: Path, names: Collection[str]) -> tuple[int, str]:
    """How many lines come before the header, and the delimiter."""
    head = list(itertools.islice(text_files.lines(file), ABOVE_HEADER + 1))
    is_tsv, wanted = sources.suffix(file) == ".tsv", {name.lower() for name in names}
    delimiters = "\t,;|" if is_tsv else ",;\t|"
    if declared := re.match(r'"?sep=(.)', "".join(head[:1]), re.IGNORECASE):  # Excel's line for the delimiter
        delimiters, head[0] = declared[1], ""

    def cells(line: str, delimiter: str) -> list[str]:
        return [
            cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter)) if cell.strip()
        ]

    candidates = []
    for number, line in enumerate(head):
        delimiter = max(delimiters, key=line.count)
        if found := cells(line, delimiter):
            candidates.append((number, delimiter if delimiter in line or is_tsv else NO_DELIMITER))
            # If an earlier line has as many cells, this one is data, even if it holds a column's name.
            earlier = (cells(other, delimiter) for other in head[:number])
            above = max((len(other) for other in earlier if not is_title(other, found)), default=0)
            if not wanted.isdisjoint(found) and above < max(len(found), 2):
                return candidates[-1]
    return candidates[0] if candidates else (len(head), delimiters[0])


def is_title(line: list[str], below: list[str]) -> bool:
    """Whether a line such as "Title,2024" is a title: it has a number, and the line below only words."""
    worded, worded_below = ([any(map(str.isalpha, cell)) for cell in cells] for cells in (line, below))
    return any(worded[:1]) and not all(worded) and all(worded_below)


def quotes_are_text(file: Path, above: int) -> bool:
    """Whether a TSV file's quotes are part of its text, as opposed to enclosing its cells.

    They are text if every line has all columns, and some cell begins with a quote but is not enclosed.
    """
    if not any('"' in block for block in text_files.blocks(file)):
        return False
    text = itertools.islice(text_files.lines(file), above, None)
    tabs, unclosed = next(text, "").count("\t"), False
    for line in text:
        if line.count("\t") != tabs and not line.isspace():
            return False
        if '"' in line and not unclosed:
            cells = line.rstrip("\n").split("\t")
            unclosed = any(cell.startswith('"') and not QUOTED_CELL.fullmatch(cell) for cell in cells)
    if tabs or not unclosed:
        return unclosed

    # With a single column, tabs cannot tell a new row from the next line of a quoted cell.
    reader = csv.reader(itertools.islice(text_files.lines(file), above, None), delimiter="\t", strict=True)
    try:
        joined = sum("\n" in "".join(cells) for cells in reader)
    except csv.Error:
        return True
    if joined > 1:
        raise InputError(
            f"{file} can be read in two ways. Pass --quotes=true if quotes enclose cells of several lines, "
            "or --quotes=false if each line is a row."
        )
    return True
