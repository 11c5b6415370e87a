"""The files of a Hugging Face dataset, by split. The `datasets` library finds and fetches them."""

import json
import re
from pathlib import Path
from typing import Any

from multinode.errors import InputError
from multinode.formats import cache, listing
from multinode.packages import need


def could_be_name(name: str) -> bool:
    """Whether the name has the form owner/dataset or owner/dataset@subset."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?", name))


def front_matter(card: Path) -> str:
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    return text.split("\n---")[0] if text.startswith("---") else ""


def knows(name: str) -> bool:
    """Whether this is a name on the Hub, or a clone whose card says which files belong to which split."""
    card = front_matter(Path(name) / "README.md")
    return not Path(name).is_absolute() or bool(re.search(r"^configs:", card, re.MULTILINE))


def files(name: str) -> dict[str, list[Path]]:
    """Each split's files. The list is cached, so later jobs need no network and read the same files."""
    local = Path(name).is_absolute()

    def write(path: Path) -> None:
        path.write_text(json.dumps(of_clone(name) if local else fetch(name)))

    sources = listing.find_files(Path(name)) if local else []
    kept = cache.cached(sources, f"dataset {name}", write)
    splits = {split: [Path(file) for file in files] for split, files in json.loads(kept.read_text()).items()}
    # The files are gone if the cache of `datasets` has been cleaned.
    if not all(file.exists() for files in splits.values() for file in files):
        kept.unlink(missing_ok=True)
        return files(name)
    return splits


def of_clone(folder: str) -> dict[str, list[str]]:
    try:
        builder = need("datasets", f"--data={folder}").load_dataset_builder(folder)
    except (OSError, ValueError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"--data={folder}: {problem} For one subset, name its folder.") from None
    return {str(split): list(files) for split, files in builder.config.data_files.items()}


def fetch(name: str) -> dict[str, list[str]]:
    datasets: Any = need("datasets", f"--data={name}, which is no file here,")
    hub: Any = need("huggingface_hub.constants", f"--data={name}")
    repository, _, subset = name.partition("@")
    was_offline = hub.HF_HUB_OFFLINE
    for offline in (True, was_offline):  # the cache first: without internet, asking the Hub takes minutes
        datasets.config.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE = offline
        try:
            splits = datasets.load_dataset(repository, subset or None)
            return {split: [file["filename"] for file in splits[split].cache_files] for split in splits}
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            problem = " ".join(str(error).splitlines()[:2])
        finally:
            datasets.config.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE = was_offline
    raise InputError(
        f"--data: {Path(name).absolute()} does not exist, and the dataset {name} cannot be loaded: {problem} "
        "A subset is named as owner/dataset@subset. If this node has no internet, run the same flags with "
        "--dry_run on a login node first."
    )
