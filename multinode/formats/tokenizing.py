"""Tokenize a text of any length in bounded memory."""

from typing import Any

WINDOW, MARGIN = 2**18, 2**12  # characters


def without_ends(text: str, begin: str | None, end: str | None) -> str:
    """A text without the special tokens that will be put around it, so that each appears once."""
    if begin and text.lstrip().startswith(begin):
        text = text.lstrip().removeprefix(begin)
    if end and text.rstrip().endswith(end):
        text = text.rstrip().removesuffix(end)
    return text


def added_first(tokenizer: Any) -> str | None:
    """The token that a Hugging Face tokenizer puts before every text, if it does."""
    return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else None


def encode(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a long text in windows, since a Hugging Face tokenizer needs 180 bytes for each character.

    Each window is tokenized with a margin on both sides, so that the tokens at its edges come out the same.
    """
    if len(text) <= WINDOW or not tokenizer.is_fast:
        return list(tokenizer.encode(text, verbose=False))
    # The tokenizer may put special tokens before and after a whole text.
    probe = tokenizer("a", return_special_tokens_mask=True)
    mask = probe["special_tokens_mask"]
    ids = probe["input_ids"][: mask.index(0)]
    for start in range(0, len(text), WINDOW):
        first, end = max(0, start - MARGIN), start + WINDOW
        piece = tokenizer(
            text[first : end + MARGIN], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = zip(piece["input_ids"], piece["offset_mapping"], strict=True)
        ids += [id for id, (offset, _) in tokens if start <= min(first + offset, len(text) - 1) < end]
    return list(ids + probe["input_ids"][len(mask) - mask[::-1].index(0) :])
