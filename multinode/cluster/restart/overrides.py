"""Resume arguments for a script that uses Hydra, whose overrides have a grammar of their own."""

import os
import re

OVERRIDE = re.compile(r"[+~]*[\w.@/][\w.@/-]*=|~")


def is_multirun(arguments: list[str]) -> bool:
    sweeps = any(OVERRIDE.match(word) and re.search(r",|range\(|glob\(", word) for word in arguments)
    return bool({"--multirun", "hydra.mode=MULTIRUN"} & set(arguments)) or ("-m" in arguments and sweeps)


def fill_in(word: str, placeholder: str, path: str) -> str:
    """Quote a path, since Hydra cannot parse one such as epoch=0-step=4.ckpt."""
    path = os.path.abspath(path)  # Hydra may change the working directory
    key, _, value = word.partition("=")
    if not OVERRIDE.match(word):
        return word.replace(placeholder, path)
    path = path.replace("${", r"\${")  # or OmegaConf would interpolate it
    if value.startswith(("'", '"')):
        return word.replace(placeholder, path.replace(value[0], f"\\{value[0]}"))
    if value.startswith(("[", "{")) and not value.startswith(placeholder):  # a list or a dictionary
        return word.replace(placeholder, quote(path))
    if placeholder in value or "=" in value:
        return f"{key}={quote(value.replace(placeholder, path))}"
    return word


def quote(text: str) -> str:
    return "'" + text.replace("'", r"\'") + "'"


def add(arguments: list[str], words: list[str]) -> list[str]:
    """Put the words right after the other overrides, since Hydra refuses a flag between two of them."""
    places = [place for place, word in enumerate(arguments, 1) if OVERRIDE.match(word)]
    if not places or not all(map(OVERRIDE.match, words)):
        return [*arguments, *words]
    return [*arguments[: places[-1]], *words, *arguments[places[-1] :]]
