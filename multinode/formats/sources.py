"""What --data names: a file, a glob, a folder or a Hub dataset, or several of those with weights."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from multinode.errors import InputError
from multinode.formats import hub, listing, splits

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
KINDS = dict.fromkeys(
    [".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather"], "rows"
)
KINDS |= {".bin": "tokens", ".npy": "tokens"}
# A dataset's card and bookkeeping, which are not its data.
ABOUT = r"(readme|license|citation)(\.\w+)?|cache-\w+\.arrow|.*\.(md|py|idx)"
ABOUT += r"|(state|dataset_(infos?|dict))\.json"


class Source(NamedTuple):
    name: str
    weight: float | None
    train: list[Path]
    val: list[Path]  # empty if the data has no split for that
    left_out: dict[Path, str]  # with the reason
    doubtful: tuple[Path, ...] = ()  # files to train on that may be meant to be held out

    def refuse_doubtful(self) -> None:
        if found := set(self.doubtful).intersection(self.train):
            raise InputError(
                f"--data: {self.name} can be read in two ways, since {min(found).name} may be meant to be "
                "held out. Name the files to train on, as in --data=a.jsonl,b.jsonl, or give the job "
                f"--val_data={min(found)}."
            )

    def describe(self) -> list[str]:
        """Lines that say how each file is used. A source with a single file needs none."""
        if len(self.train) + len(self.val) + len(self.left_out) < 2:
            return []
        validating = f", validating on {listed(self.val)}" if self.val else ""
        lines = [f"{self.name}: training on {listed(self.train)}{validating}."]
        for reason in dict.fromkeys(self.left_out.values()):
            files = [file for file, why in self.left_out.items() if why == reason]
            lines.append(f"  Leaving out {listed(files)}: {reason}.")
        return lines


def listed(files: list[Path], most: int = 5) -> str:
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def suffix(file: Path) -> str:
    """The file's suffix in lower case, ignoring that of a compression: a.JSONL.gz gives .jsonl."""
    return Path(file.stem if file.suffix.lower() in COMPRESSED else file.name).suffix.lower()


def kind(file: Path) -> str:
    return KINDS.get(suffix(file), "text")


def parse(data: Path | str) -> list[tuple[str, float | None]]:
    """Split a.jsonl:3,b/:1 into sources and their weights. A local source becomes an absolute path."""
    whole = os.path.lexists(os.path.expanduser(data))  # a real file's name may have commas and colons
    found = []
    for word in [str(data)] if whole else str(data).split(","):
        name, weight = word.strip() if not whole else word, None
        if not whole and (match := re.fullmatch(r"(.+):\s*(\d+\.?\d*|\.\d+)", name)):
            name, weight = match[1], float(match[2])
        path = os.path.abspath(os.path.expanduser(name))
        # Brackets in the working folder's name are no part of the user's pattern.
        pattern = os.path.normpath(os.path.join(glob.escape(os.getcwd()), os.path.expanduser(name)))
        if name and (os.path.lexists(path) or os.path.exists(f"{path}.idx")):
            name = path
        elif name and matches(pattern):
            name = pattern
        elif not hub.could_be_name(name) or suffix(Path(name)) in (*KINDS, ".txt"):
            raise InputError(f"--data: {path if name else repr(name)} does not exist")
        found.append((name, weight))
    if (weights := [weight for _, weight in found]).count(None) not in (0, len(found)) or 0 in weights:
        raise InputError(
            f"--data={data}: give each source a weight above 0, as in a.jsonl:3,b.jsonl:1, or none"
        )
    return found


def absolute(data: Path | str | None) -> Path | str | None:
    """The value of --data with absolute paths, so that a run resumes from any working folder."""
    if not data:
        return None
    found = parse(data)
    text = ",".join(name if weight is None else f"{name}:{weight:f}" for name, weight in found)
    if os.path.isabs(text) and os.path.lexists(text):
        return Path(text)
    if ambiguous := [name for name, _ in found if "," in name]:
        raise InputError(
            f"--data: the path {ambiguous[0]} has a comma, which would separate two sources. Rename that "
            "folder, or give a single file or folder."
        )
    return text


def matches(pattern: str) -> list[Path]:
    return [
        path for name in sorted(glob.glob(pattern, recursive=True)) if listing.visible(path := Path(name))
    ]


def resolve(data: Path | str | None) -> list[Source]:
    if not data:
        return [Source("Python's source", None, listing.find_text(None), [], {})]
    return [locate(name)._replace(name=name, weight=weight) for name, weight in parse(data)]


def locate(name: str) -> Source:
    path = Path(name)
    if hub.knows(name):
        given = hub.files(name)
        files = {file: splits.mentioned(split) for split, files in given.items() for file in files}
        return divide(files if len(given) > 1 else dict.fromkeys(files, "train"), {}, name)
    if not path.exists() and os.path.exists(f"{name}.idx"):  # Megatron names a dataset without its suffix
        path = Path(f"{name}.bin")
    if path.is_file():
        return Source(name, None, listing.find_files(path), [], {})
    tops = [path] if os.path.lexists(path) else matches(name)
    found = list(dict.fromkeys(file for top in tops for file in listing.find_files(top)))
    root = path if path.is_dir() else Path(os.path.commonpath([top.parent for top in tops]))

    data = [file for file in found if not re.fullmatch(ABOUT, file.name, re.IGNORECASE)]
    tokens, rows = ([file for file in data if kind(file) == wanted] for wanted in ("tokens", "rows"))
    plain = [file for file in data if suffix(file) in (".txt", ".text", ".raw")]
    # In a folder of source code or of stories, test/ is not a split, and a README is ordinary text.
    is_dataset = tokens or len(rows) > len([file for file in found if file.suffix != ".md"]) / 4
    if not is_dataset:
        found_splits = list(splits.by_name(plain, root).values())
        is_dataset = "train" in found_splits and 2 * sum(map(bool, found_splits)) > len(data)
    if not is_dataset:
        card = [file for file in found if file.name == "README.md" and hub.front_matter(file) and plain]
        text = [file for file in found if file not in card]
        doubtful = splits.doubtful(text, root) if 2 * len(plain) > len(found) else ()
        return Source(name, None, text, [], dict.fromkeys(card, "a dataset's card"), doubtful)
    named = splits.of_files(tokens or data, root)
    others = [file for file in found if file not in named and file.suffix != ".idx"]
    reason = "no token file" if tokens else "a dataset's card, code or bookkeeping"
    source = divide(named, dict.fromkeys(others, reason), name)
    return source._replace(doubtful=splits.doubtful(tokens or data, root))


def divide(named: dict[Path, str | None], left_out: dict[Path, str], name: str) -> Source:
    """Sort the files by split. The test split is never trained on, and validates if there is no other."""
    validating = "val" if "val" in named.values() else "test"
    train, val = ([file for file in named if named[file] == wanted] for wanted in ("train", validating))
    if not train:
        raise InputError(f"--data: {name} has no split to train on")
    reasons = {"test": "the test split", None: "outside the training and the validation split"}
    others = {file: reasons[split] for file, split in named.items() if split not in ("train", validating)}
    return Source(name, None, train, val, left_out | others)
