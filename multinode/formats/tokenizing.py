"""Tokenize a text of any length in bounded memory."""

from typing import Any

WINDOW, MARGIN = 2**18, 2**12  # characters


def encode(tokenizer: Any, text: str) -> list[int]:
    """A Hugging Face tokenizer's ids for a text, which would take it 180 bytes per character in one call.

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
