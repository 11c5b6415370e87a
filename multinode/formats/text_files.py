"""Read a file of UTF-8 text, which may be compressed."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from multinode.errors import InputError
from multinode.formats import sources
from multinode.packages import need

PIECE = 2**20  # characters; a large text file comes in pieces of this size


def compressed(file: Path) -> bool:
    return file.suffix.lower() in sources.COMPRESSED


@contextlib.contextmanager
def unpacked(file: Path) -> Iterator[Any]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    # The zstandard package would read a truncated file without an error, so we use pyarrow.
    openers[".zst"] = lambda path, _: need("pyarrow", str(file)).input_stream(str(path), "zstd")
    try:
        with openers.get(file.suffix.lower(), open)(file, "rb") as opened:
            yield opened
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def decoded(file: Path, newline: str | None = None) -> Iterator[TextIO]:
    """The text without a byte-order mark, and by default with Unix line ends."""
    try:
        with unpacked(file) as opened:
            yield io.TextIOWrapper(opened, "utf-8-sig", newline=newline)
    except UnicodeDecodeError:
        raise not_utf8(file) from None


def not_utf8(file: Path) -> InputError:
    """The error for a file that is not UTF-8. The file is read again to find the bad line."""
    with unpacked(file) as opened:
        text = io.TextIOWrapper(opened, "utf-8-sig", "replace")
        number = next((n for n, line in enumerate(text, 1) if "\ufffd" in line or "\0" in line), 1)
    return InputError(
        f'{file}:{number}: not UTF-8 text. Save the file as UTF-8, which Excel calls "CSV UTF-8", or convert '
        "it with `iconv -f ITS_ENCODING -t UTF-8`."
    )


def lines(file: Path) -> Iterator[str]:
    with decoded(file) as text:
        first = text.readline()
        if "\0" in first[:4]:  # UTF-16 would otherwise pass for UTF-8 with a zero after each letter
            raise not_utf8(file)
        yield from [first] if first else []
        yield from text


def blocks(file: Path, newline: str | None = None) -> Iterator[str]:
    """The text in blocks of a fixed size, for a file whose lines may be too long to read whole."""
    with decoded(file, newline) as text:
        while block := text.read(PIECE):
            yield block


def pieces(text: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Join lines into pieces of about PIECE characters. Each comes with whether it is the last."""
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
