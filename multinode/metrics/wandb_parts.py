"""The files in which W&B's client keeps a run, one for each job.

The client buffers what it writes. When a job is killed, its file lacks the last steps and ends in the middle
of a record, and `wandb sync` then uploads none of the later files. The client has no public call that reads
or repairs one, so only this module knows the format. tests/jobs/test_tracking.py checks it on real files.
"""

import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

# The format is LevelDB's log: blocks in which each piece of a record has a checksum, a size and a kind.
FILE_HEADER, BLOCK = 7, 2**15
PIECE = struct.Struct("<IHB")
WHOLE, LAST = 1, 4  # the kinds of piece that end a record


def records(file: Path) -> Iterator[tuple[Any, int]]:
    """Each whole record, with the position of its end."""
    with file.open("rb") as stream:
        stream.seek(FILE_HEADER)
        record = b""
        while len(header := stream.read(PIECE.size)) == PIECE.size:
            _, size, kind = PIECE.unpack(header)
            if len(piece := stream.read(size)) < size:
                return
            record += piece
            if kind in (WHOLE, LAST):
                yield Record.FromString(record), stream.tell()
                record = b""
            if (padding := -stream.tell() % BLOCK) < PIECE.size:
                stream.read(padding)


def repair(run: Path) -> int:
    """Make the run's files fit for `wandb sync`. Returns the last step that they have, or -1."""
    last_step = -1
    for file in run.glob("wandb/*run-*/*.wandb"):
        length, begun = 0, False
        for record, length in records(file):  # noqa: B007
            begun |= record.HasField("run")
            if record.HasField("history"):
                last_step = max(last_step, record.history.step.num)
        if not begun:  # the job was killed before the client had written the run's first record
            shutil.rmtree(file.parent)
        elif length < file.stat().st_size:
            with file.open("r+b") as stream:
                stream.truncate(length)
    return last_step


def mark_synced(run: Path) -> None:
    """Have `wandb sync` skip the offline files."""
    for file in run.glob("wandb/offline-run-*/*.wandb"):
        file.with_suffix(".wandb.synced").touch()
