"""Small sets of images, in each form that the images task reads."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]


def write_folders(root, train=6, val=2, classes=CLASSES):
    """Noise with a colour for each class, in sizes that differ. With no `val`, there are no splits."""
    generator = np.random.default_rng(0)
    for split, count in {"train": train, "val": val}.items() if val else [("", train)]:
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            colour = [128 * (label + 1 >> bit & 1) for bit in range(3)]
            for number in range(count):
                noise = generator.integers(128, size=(36 + number, 44 - number, 3))
                Image.fromarray((noise + colour).astype(np.uint8)).save(root / split / name / f"{number}.jpg")
    return root


def files_of(root, split):
    return sorted((root / split).glob("*/*.jpg"))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-200])


def write_table(root):
    files = [(split, file) for split in ("train", "val") for file in files_of(root, split)]
    lines = [f"{file.relative_to(root)},{file.parent.name},{split}\n" for split, file in files]
    (root / "labels.csv").write_text("path,label,split\n" + "".join(lines))
    return root / "labels.csv"


def write_parquet(root, out):
    """As a data set on the Hub has them."""
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    for split, name in {"train": "train", "val": "validation"}.items():
        rows = [
            {"img": {"bytes": file.read_bytes(), "path": file.name}, "label": CLASSES.index(file.parent.name)}
            for file in files_of(root, split)
        ]
        whole = datasets.Dataset.from_list(rows, features)
        for number in range(2):
            whole.shard(2, number).to_parquet(out / "data" / f"{name}-0000{number}-of-00002.parquet")
    return out


def write_webdataset(root, out):
    out.mkdir()
    for split in ("train", "val"):
        with tarfile.open(out / f"pets-{split}-0000.tar", "w") as tar:
            for file in files_of(root, split):
                label = str(CLASSES.index(file.parent.name)).encode()
                for suffix, data in {"jpg": file.read_bytes(), "cls": label}.items():
                    member = tarfile.TarInfo(f"{file.parent.name}_{file.stem}.{suffix}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return out
