"""multinode tokenize: text to shards of tokens, on all cores.

The input is divided into shards by its sizes alone, and a shard gets its name only once it is whole. So the
elements of a job array need not talk to each other, and a job that was killed goes on with what is missing.
"""

import hashlib
import io
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from multinode.errors import InputError
from multinode.files import all_may_read, checked_lines, replacing, writing
from multinode.formats import rows, sources, text_files, token_files, tokenizing
from multinode.formats.tally import Tally
from multinode.packages import need

PIECE = 2**14  # characters; a longer document is cut, so that all cores can work on it
BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")  # where a cut changes no token


class Part(NamedTuple):
    """A file, or some of its bytes or of its row groups."""

    file: Path
    size: int
    span: range | None = None


def main(
    data: str,
    out: Path,
    tokenizer: str,
    text_field: str,
    shard_mb: float,
    quotes: str | None = None,
    max_skipped: float | None = None,
) -> None:
    if max_skipped is not None and not 0 <= max_skipped <= 1:
        raise InputError("--max_skipped is a share, from 0 to 1")
    reading = rows.Reading((text_field,), quotes == "true" if quotes else None, max_skipped)
    found = sources.resolve(data)
    if not shard_mb > 0 or any(source.weight for source in found):
        raise InputError(
            "--shard_mb must be above 0, and sources take no weights here. Tokenize each by itself."
        )
    if any(out.resolve().is_relative_to(source.name) for source in found):
        raise InputError(f"{out} is inside the data, which would then change. Choose a folder beside it.")
    for source in found:
        source.refuse_doubtful()
    splits = {"train": [f for s in found for f in s.train], "val": [f for s in found for f in s.val]}
    files = splits["train"] + splits["val"]
    if not files or (ready := [file for file in files if sources.kind(file) == "tokens"]):
        raise InputError(f"{ready[0]} has tokens already" if files else f"{data} is empty")
    size, tables = int(shard_mb * 2**20) or 1, rows.tabular(files, reading, listing := Tally())
    plan = {
        f"{split}_{number:05}.npy": parts
        for split in splits
        for number, parts in enumerate(
            grouped([p for f in splits[split] for p in divide(f, size, f in tables)], size)
        )
    }
    encoder = Encoder(tokenizer)
    identity = [
        encoder.name,
        f"{text_field} {quotes}" if quotes else text_field,
        [(p.file.name, p.size, p.span) for parts in plan.values() for p in parts],
    ]
    about = {"tokenizer": encoder.name, "vocab_size": encoder.vocab_size, "shards": len(plan)}
    about["plan"] = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    for file in [*out.glob("*.npy"), *out.glob("*.bin")]:
        if token_files.describe(file, None).about != about:
            raise InputError(
                f"{file} is from other data, another tokenizer or other options. Choose another folder."
            )
    for line in [*(line for source in found for line in source.describe()), *listing.describe(data)]:
        print(line)

    index, count = array_place()
    out.mkdir(parents=True, exist_ok=True)
    for name in list(plan)[index::count]:
        if not (out / name).exists():
            for left in out.glob(f".{name}.*.partial"):  # by a job that was killed
                left.unlink()
            tally, parts = Tally(), plan[name]
            texts = (text for part in parts for text in documents(part, reading, tally, part.file in tables))
            tokens = encoder.write(texts, out / name, about, mode_for([part.file for part in parts], out))
            print(f"{name}: {tokens:,} tokens", *tally.describe(name), sep="\n", flush=True)
    missing = sum(not (out / name).exists() for name in plan)
    print(
        f"{missing} of {len(plan)} shards are left to the other jobs of the array."
        if missing
        else f"Train with --data={out}"
    )


def mode_for(files: list[Path], out: Path) -> int:
    """The mode for a shard. Tokens reveal the text, so it gets only the read bits that all sources have."""
    mode = 0o666 if all_may_read({file.parent for file in files}, out.absolute()) else 0o600
    for file in files:
        mode &= file.stat().st_mode | 0o622
    return mode


def array_place() -> tuple[int, int]:
    """This job's index in its job array, and the number of jobs in the array."""
    task, first, last, step, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", 1)) for name in ("ID", "MIN", "MAX", "STEP", "COUNT")
    )
    if (last - first) // max(step, 1) + 1 != count:
        raise InputError(
            "the elements of this array are not evenly spaced. Use a range, such as --array=0-7."
        )
    return (task - first) // max(step, 1), count


def divide(file: Path, size: int, table: bool) -> list[Part]:
    total, suffix = file.stat().st_size, sources.suffix(file)
    if (
        total <= size
        or text_files.compressed(file)
        or (table and suffix not in (".jsonl", ".ndjson", ".parquet"))
    ):
        return [Part(file, total)]  # these can be read only from their start
    if table and suffix != ".parquet" and rows.is_array(file):
        return [Part(file, total)]
    if suffix == ".parquet":
        groups = need("pyarrow.parquet", str(file)).ParquetFile(file).num_row_groups
        return [Part(file, total // groups, range(group, group + 1)) for group in range(groups)]
    return [
        Part(file, min(size, total - start), range(start, start + size)) for start in range(0, total, size)
    ]


def grouped(parts: list[Part], size: int) -> Iterator[list[Part]]:
    starts = itertools.accumulate((part.size for part in parts), initial=0)
    for _, group in itertools.groupby(zip(starts, parts, strict=False), lambda pair: pair[0] // size):
        yield [part for _, part in group]


def documents(
    part: Part, reading: rows.Reading, tally: Tally, table: bool
) -> Iterator[tuple[str, bool, bool]]:
    """Texts, each with whether it begins a document and whether it ends one."""
    file, span = part.file, part.span
    by_bytes = span and sources.suffix(file) != ".parquet"
    try:
        if table:
            if by_bytes:
                found = rows.json_lines(file, lines_in(part))
            else:
                found = rows.table_rows(file, span) if span else rows.read(file, reading, tally)
            # In a part, lines are counted from its start.
            name = Path(f"{file} from byte {span.start:,}") if span and by_bytes and span.start else file
            yield from ((text, True, True) for text in rows.texts(name, found, reading, tally))
            return
        begins = not span or span.start == 0
        at_end, ended = not span or span.stop >= file.stat().st_size, False
        for text, last in text_files.pieces(lines_in(part) if span else text_files.lines(file)):
            ended = last and at_end
            yield text, begins, ended
            begins = False
        if at_end and not ended:  # the file's last line began in the previous part
            yield "", False, part.size > 0
    except InputError:
        # The error counts lines from the part's start. Reading the whole file raises it with the true line.
        if by_bytes and span and span.start:
            deque(documents(Part(file, part.size), reading, Tally(), table), maxlen=0)
        raise


def lines_in(part: Part) -> Iterator[str]:
    """The lines that begin in a span of bytes."""
    span = part.span
    assert span

    def raw() -> Iterator[str]:
        with part.file.open("rb") as file:
            file.seek(position := max(0, span.start - 1))
            position += len(file.readline()) if span.start else 0
            while position < span.stop and (line := file.readline()):
                text = line.decode("utf-8" if position else "utf-8-sig", "surrogateescape")
                position += len(line)
                yield from io.StringIO(text, newline=None) if "\r" in text else [text]

    return checked_lines(raw(), part.file)


class Encoder:
    def __init__(self, name: str) -> None:
        self.name = os.path.abspath(name) if os.path.exists(name) else name
        transformers: Any = need("transformers", "multinode tokenize")
        # The cache comes first, since without internet a request to the Hub takes minutes to fail.
        for local_files_only in (True, False):
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, local_files_only=local_files_only
                )
                if tokenizer.encode("a") and tokenizer.is_fast:
                    break
                problem = "it has no tokenizer.json"
            except (OSError, ValueError) as error:
                problem = str(error).splitlines()[0]
        else:
            raise InputError(f"cannot load --tokenizer={name}: {problem}")
        if tokenizer.eos_token_id is None:
            raise InputError(f"--tokenizer={name} has no end-of-text token to put between documents")
        self.first, self.last = tokenizing.added_first(tokenizer), tokenizer.eos_token
        self.begin = [tokenizer.bos_token_id] if self.first else []
        self.end = [tokenizer.eos_token_id]
        self.backend, self.vocab_size = tokenizer.backend_tokenizer, len(tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.dtype = "<u2" if self.vocab_size <= 2**16 else "<u4"
        self.batch = 2**19 * len(os.sched_getaffinity(0))  # characters

    def write(
        self, texts: Iterator[tuple[str, bool, bool]], path: Path, about: dict[str, Any], mode: int
    ) -> int:
        """Write one shard. The tokenizer releases the GIL, so this thread reads ahead while it works."""
        tokens = 0
        waiting: deque[Future[np.ndarray]] = deque()
        with (
            writing(path),
            replacing(path) as partial,
            open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
            ThreadPoolExecutor(2) as pool,
        ):
            token_files.write_header(file, self.dtype, 0)
            for batch in itertools.chain(self.batches(texts), [None]):
                waiting += [pool.submit(self.encode, batch)] if batch else []
                while len(waiting) > (2 if batch else 0):
                    tokens += len(ids := waiting.popleft().result())
                    file.write(ids.tobytes())
            file.write(json.dumps(about).encode())  # np.load() ignores what follows the array
            token_files.write_header(file, self.dtype, tokens)
        return tokens

    def batches(self, texts: Iterator[tuple[str, bool, bool]]) -> Iterator[list[tuple[str, bool, bool]]]:
        batch, size = [], 0
        for text, begins, ends in texts:
            text = tokenizing.without_ends(text, self.first if begins else None, self.last if ends else None)
            start = 0
            while True:
                cut = BETWEEN_WORDS.search(text, start + PIECE, start + 16 * PIECE)
                stop = cut.start() if cut else min(len(text), start + 16 * PIECE)
                batch.append((text[start:stop], begins and start == 0, ends and stop == len(text)))
                size, start = size + stop - start + 1, stop
                if size >= self.batch:
                    yield batch
                    batch, size = [], 0
                if stop == len(text):
                    break
        if batch:
            yield batch

    def encode(self, batch: list[tuple[str, bool, bool]]) -> np.ndarray:
        ids: list[int] = []
        encoded = self.backend.encode_batch_fast([text for text, *_ in batch], add_special_tokens=False)
        for (_, begins, ends), one in zip(batch, encoded, strict=True):
            ids += self.begin * begins + one.ids + self.end * ends
        return np.array(ids, self.dtype)
