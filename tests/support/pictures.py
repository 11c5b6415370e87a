"""Small sets of images, in each form that the images task reads."""

import io
import tarfile
import zlib

import numpy as np
from PIL import Image, TiffImagePlugin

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
    for split in ("train", "val"):
        members = {}
        for file in files_of(root, split):
            key, label = f"{file.parent.name}_{file.stem}", CLASSES.index(file.parent.name)
            members |= {f"{key}.jpg": file.read_bytes(), f"{key}.cls": b"%d" % label}
        write_tar(out / f"pets-{split}-0000.tar", members)
    return out


def write_shades(root, names):
    """A plain image under each name, whose shade is its place in the list."""
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(root / name)
    return root


def shade(value, kind="PNG"):
    Image.new("L", (4, 4), value).save(file := io.BytesIO(), kind)
    return file.getvalue()


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def write_deep_png(path, values):
    """Colours of 16 bits, which Pillow cannot write."""

    def chunk(kind, data):
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    height, width, bands = values.shape
    header = width.to_bytes(4) + height.to_bytes(4) + bytes([16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def write_tiff(path, values, planes=False, compressed=False):
    """With the values' own type and byte order, and one strip for each plane."""
    order, (height, width, bands) = ">" if values.dtype.byteorder == ">" else "<", values.shape
    strips = [part.tobytes() for part in (values.transpose(2, 0, 1) if planes else [values])]
    strips = [zlib.compress(strip) if compressed else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"MM" if order == ">" else b"II")
    tags.update({256: width, 257: height, 258: (8 * values.itemsize,) * bands, 259: 8 if compressed else 1})
    tags.update({262: 2 if bands == 3 else 1, 277: bands, 278: height, 279: sizes, 284: 2 if planes else 1})
    tags.update({273: np.cumsum([0, *sizes[:-1]]).tolist(), 339: " uif".index(values.dtype.kind)})
    with path.open("wb") as file:
        tags.save(file)  # it adds its own size to the strips' offsets
        file.write(b"".join(strips))
