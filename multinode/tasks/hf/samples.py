"""Tokenize rows and text files into samples, and show the user what was made of them."""

import bisect
import itertools
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from multinode.errors import InputError
from multinode.formats import rows, sources, text_files, tokenizing
from multinode.formats.tally import Tally
from multinode.tasks.hf import chat, packing
from multinode.tasks.hf.template import Span, Template

NO_ANSWER_FITS = "no token of an answer fits in --seq_len"
UNREAD_KEY = "Messages with a key that the chat template does not read"
SPECIAL_TOKENS = "Texts with special tokens at their ends, which are not added again"


class Converter:
    def __init__(
        self, template: Template, reading: rows.Reading, prefer_chat: bool | None, seq_len: int, out: BinaryIO
    ) -> None:
        self.template, self.tokenizer, self.reading = template, template.tokenizer, reading
        self.prefer_chat, self.seq_len = prefer_chat, seq_len
        self.tally, self.writer = Tally(), packing.Writer(out)
        self.begin, self.end = tokenizing.added_first(self.tokenizer), self.tokenizer.eos_token
        self.end_id = self.tokenizer.eos_token_id
        if self.tokenizer.is_fast:  # tokenizer.json may turn on truncation and padding
            self.tokenizer.backend_tokenizer.no_truncation()
            self.tokenizer.backend_tokenizer.no_padding()
        self.read_keys = {"role", "content", "tool_calls", "tool_call_id", *chat.REASONING}
        self.read_keys |= set(re.findall(r"\w+", str(self.tokenizer.chat_template)))

    def convert(self, files: list[Path]) -> Tally:
        tables = rows.tabular(files, self.reading, self.tally)
        for file in files:
            if sources.kind(file) == "tokens":
                raise InputError(f"{file} has tokens, which the gpt task takes. The hf task takes text.")
            if file in tables:
                self.add_rows(file)
            else:
                self.add_text_file(file)
        self.tally.counts |= self.writer.close()
        return self.tally

    def add_text_file(self, file: Path) -> None:
        for text, last in text_files.pieces(text_files.lines(file)):
            self.add_text(text, file.name, last)

    def add_rows(self, file: Path) -> None:
        found = rows.read(file, self.reading, self.tally)
        for _ in rows.usable(
            file, found, self.reading, self.tally, lambda *row: (None, self.add_row(file, *row))
        ):
            pass

    def add_row(self, file: Path, number: int, columns: rows.Columns) -> rows.Names:
        """Returns the columns that it has used."""
        name, place = self.reading.names[0], f"{file.name}:{number}"
        # pandas writes NaN for an empty cell, and no other value differs from itself.
        columns = {key: value if value == value else None for key, value in columns.items()}
        holds_messages = isinstance(columns.get(name), list) or (name in chat.CHATS and name in columns)
        if not holds_messages and not self.is_chat(columns, f"{file}:{number}"):
            self.add_text(rows.text_of(columns, name), place)
            return (name,)
        if sources.suffix(file) in (".parquet", ".arrow", ".feather"):
            columns = {key: chat.without_nulls(value) for key, value in columns.items()}
        found, used, notes = chat.of_row(columns, name if holds_messages else None)
        if (cleaned := self.template.without_own_ends(found)) != found:
            notes.append(SPECIAL_TOKENS)
        if name in chat.CHATS and isinstance(columns[name], str):
            notes.append(f'Rows whose "{name}" is a chat written as JSON')
        if columns.get(name) == "":
            notes.append(f'Rows whose chat is taken since "{name}" is empty')
        for key in sorted({key for message in found.messages for key in message} - self.read_keys):
            notes.append(f'{UNREAD_KEY}, "{key}"')
        encoded = [self.encode(*sample) for sample in self.template.samples(cleaned)]
        if not (fitting := [ids for ids in encoded if ids[1 : self.seq_len].max(initial=-1) >= 0]):
            raise rows.Unusable(NO_ANSWER_FITS)
        if len(encoded) > 1:
            notes.append("Chats that make several samples, since the template rewrites their earlier answers")
        for note in notes:
            self.tally.note(note, place)
        cut = any(len(ids) > self.seq_len and bool(ids[self.seq_len :].max() >= 0) for ids in encoded)
        self.count(chats=1, cut=cut)
        self.keep_as_example(kind_of(found, used, cut), place)
        for ids in fitting:
            self.writer.add(ids[: self.seq_len])
        return (*used, *(key for key, value in columns.items() if key in chat.COLUMNS and not value))

    def is_chat(self, columns: rows.Columns, place: str) -> bool:
        name = self.reading.names[0]
        if name != "text":
            return False
        if not columns.get("text"):
            return chat.is_chat(chat.filled(columns)) or (
                "text" not in columns and chat.is_chat(set(columns))
            )
        if self.prefer_chat is False or not chat.is_chat(has := chat.filled(columns)):
            return False
        if self.prefer_chat is None:
            others = ", ".join(f'"{column}"' for column in chat.COLUMNS if column in has)
            raise InputError(
                f'{place}: this row has a "text", and also a chat in {others}. Pass --chat to train on the '
                "chat's answers, or --text_field=text to train on the text."
            )
        return True

    def add_text(self, text: str, place: str, ends: bool = True) -> None:
        if (bare := tokenizing.without_ends(text, self.begin, self.end if ends else None)) != text:
            self.tally.note(SPECIAL_TOKENS, place)
        ids = tokenizing.encode(self.tokenizer, bare)
        if ids[-1:] == [self.end_id] and ends and not bare.endswith(self.end):  # the tokenizer added the end
            self.tally.note("Texts that the tokenizer ends by itself", place)
        elif ends and self.end:
            ids.append(self.end_id)
        if len(ids) > 1:
            self.keep_as_example("text", place)
        # Samples overlap by one token, since a sample's first is not predicted.
        for start in range(0, len(ids) - 1, self.seq_len - 1):
            self.writer.add(np.array(ids[start : start + self.seq_len], "<i4"))

    def encode(self, text: str, spans: list[Span]) -> np.ndarray:
        """Tokenize a chat. Tokens outside the answers' `spans` are stored as ~id, and are not trained on."""
        if not self.tokenizer.is_fast:
            raise InputError("finding the answers in a chat needs a model that has a tokenizer.json")
        rows.whole_characters(text, "messages")
        # The tokenizer's own call is slower, since it prepares options that we do not use.
        encoded = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = np.array(encoded.ids, "<i4"), encoded.offsets
        stored = ~ids
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            last = bisect.bisect_left(offsets, end, key=lambda offset: offset[0])
            stored[first:last] = ids[first:last]
        return stored

    def count(self, **numbers: int) -> None:
        for name, number in numbers.items():
            self.tally.counts[name] = self.tally.counts.get(name, 0) + number

    def keep_as_example(self, kind: str, place: str) -> None:
        """Remember the next sample as an example for the plan, if it is the first of its kind."""
        self.tally.examples.setdefault(kind, (len(self.writer), place))


def kind_of(found: chat.Chat, used: rows.Names, cut: bool) -> str:
    said = sum(message["role"] == "assistant" for message in found.messages)
    traits = {
        "a system prompt": found.messages[0]["role"] == "system",
        "tool calls": any("tool_calls" in message for message in found.messages),
        "several answers": len(found.answers) > 1,
        "answers that are only context": said > len(found.answers),
        "its end cut off": cut,
    }
    named = [trait for trait, holds in traits.items() if holds]
    return " + ".join(used) + (f", with {' and '.join(named)}" if named else "")


def describe(tally: Tally, seq_len: int) -> list[str]:
    counts, lines = tally.counts, []
    if counts.get("chats"):
        dropped = tally.skipped.get(NO_ANSWER_FITS, [0])[0]
        lines.append(
            f"Of {counts['chats'] + dropped:,} chats, {counts['cut']:,} were cut to --seq_len={seq_len}, and "
            f"{dropped:,} were dropped since no token of an answer fits."
        )
    share = counts["trained"] / max(counts["tokens"], 1)
    return [
        *lines,
        f"{counts['samples']:,} samples have {counts['tokens']:,} tokens, of which {share:.1%} are trained.",
    ]


def marked(tokenizer: Any, sample: np.ndarray, longest: int) -> str:
    """A sample on one line, with ⟦ ⟧ around the tokens in the loss. Long stretches lose their middle."""
    ids, trained = np.where(sample < 0, ~sample, sample).tolist(), [False, *(sample[1:] >= 0)]
    line, done, end = "", "", 0
    for is_trained, stretch in itertools.groupby(trained):
        # Decoded from the start, since a token's space may depend on the one before it.
        end += len(list(stretch))
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False).rstrip("\ufffd")
        part, done = text[len(done) :], text
        part = f"{part[: longest // 2]} [...] {part[-longest // 2 :]}" if len(part) > longest + 10 else part
        line += f"⟦{part}⟧" if is_trained else part
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
