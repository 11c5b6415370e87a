"""Which files of a folder are for training, for validation and for testing."""

import re
from pathlib import Path

from multinode.errors import InputError

SPLITS = {
    "train": "train|training",
    "val": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation",
}
SPLIT_OF_WORD = {word: split for split, words in SPLITS.items() for word in words.split("|")}
# These match the numbering and the suffixes in a name such as train-00000-of-00002-a09b74b3.json.gz.
NUMBERING = r"(?<![a-z])([0-9a-f]{8,}|of|part|shard|chunk)(?![a-z])"
SUFFIXES = r"(\.(txt|text|raw|tokens|jsonl?|ndjson|[ct]sv|parquet|arrow|feather|tar|bin|npy|gz|bz2|xz|zst))+$"
FILLERS = {"data", "dataset", "set", "split", "examples", "samples"}  # words that say nothing of the content


def mentioned(name: str) -> str | None:
    """The split of the first word in the name that names one, such as "dev" or "training"."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD), None)


def words_of(name: str) -> tuple[str, ...]:
    return tuple(re.findall("[a-z]+", re.sub(NUMBERING, "", re.sub(SUFFIXES, "", name.lower()))))


def readings(path: Path) -> list[tuple[str, tuple[str, ...]]]:
    """Each split that a part of the path mentions, together with the other words of that part."""
    found = []
    for words in map(words_of, path.parts):
        for place, word in enumerate(words):
            if word in SPLIT_OF_WORD:
                found.append((SPLIT_OF_WORD[word], (*words[:place], *words[place + 1 :])))
    return found


def by_name(files: list[Path], root: Path) -> dict[Path, str | None]:
    """Each file's split, if a name in its path is nothing but a split, as in train-00001.parquet or val/.

    Names that differ only in their split count too, such as wiki_train.txt and wiki_test.txt. A name that
    merely contains such a word, like strength_training.txt, does not count.
    """
    possible = {file: readings(file.relative_to(root)) for file in files}
    every = {reading for found in possible.values() for reading in found}
    paired = {rest for split, rest in every if split != "train" and ("train", rest) in every}
    return {
        file: next((split for split, rest in found if not rest or rest in paired), None)
        for file, found in possible.items()
    }


def of_files(files: list[Path], root: Path) -> dict[Path, str | None]:
    """The split of each file of a dataset, or None for a file that is in no split."""
    named = by_name(files, root)
    unnamed = [file for file in files if not named[file]]
    training = [file for file in files if named[file] == "train"]
    if training and not any(("train", ()) in readings(file.relative_to(root)) for file in training):
        for file in unnamed:
            if file.suffix == training[0].suffix:
                raise InputError(
                    f"--data: {root} has splits, such as {training[0].name}, and {file.name} is in none of "
                    "them. Name the files to train on, as in --data=a.jsonl,b.jsonl, and pass --val_data."
                )
    if training:
        return named
    # With no training split, train on the files outside any split, or on all if there are none.
    return {file: (split or "train") if unnamed else "train" for file, split in named.items()}


def of_folders(folders: list[Path]) -> dict[Path, str | None]:
    """The split of each of these relative paths, or None for a path that is in no split."""
    named = by_name(folders, Path()) | {path: mentioned(str(path)) for path in doubtful(folders, Path())}
    return named if "train" in named.values() else {path: split or "train" for path, split in named.items()}


def doubtful(files: list[Path], root: Path) -> tuple[Path, ...]:
    """The files that are in no split, although their names suggest that they are meant to be held out.

    Examples are validation_set.txt, wiki_val.txt beside wiki.txt, and b_test.txt beside only a_train.txt.
    """
    named, paths = by_name(files, root), {file: file.relative_to(root) for file in files}
    mentions = {mentioned(str(path)) for path in paths.values()}
    if mentions <= {"val", "test"}:  # there is nothing to hold them out from
        return ()
    names = {words_of(part) for path in paths.values() for part in path.parts}
    return tuple(
        file
        for file in files
        for split, rest in readings(paths[file])
        if not named[file] and split != "train"
        if None not in mentions or rest in names or FILLERS.issuperset(rest)
    )
