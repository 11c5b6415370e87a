"""--keep_best: the checkpoint with the best validation score is never pruned."""

import math
import re
from collections.abc import Mapping

from multinode.errors import InputError

LOWER = r"loss|perplexity|error|mse|mae|wer"
HIGHER = r"acc|accuracy|f1|auroc|auc|precision|recall|bleu"


def parse(text: str) -> tuple[str, int]:
    """The metric's logged name, and a sign: 1 if lower is better, and -1 if higher is better."""
    name, _, mode = text.partition(":")
    name = "val_" + name.removeprefix("val_")
    guesses = [
        mode for mode, words in (("min", LOWER), ("max", HIGHER)) if re.search(rf"_({words})(_|$)", name)
    ]
    if (mode := mode or "".join(guesses)) not in ("min", "max"):
        raise InputError(
            f"--keep_best={text}: say which way is better, by --keep_best={name}:min or {name}:max"
        )
    return name, 1 if mode == "min" else -1


def score(text: str, row: Mapping[str, float | None]) -> float:
    name, sign = parse(text)
    value = row.get(name)
    return sign * value if value is not None and math.isfinite(value) else math.inf
