"""UCI's handwritten digits, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from multinode.errors import InputError
from multinode.formats.images.catalog import Catalog, Group

SIZE = 8


class Digits:
    """A store of grey pixels."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels, self.identities = pixels, np.arange(len(pixels))

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, number: int) -> str:
        return str(number)

    def file(self, number: int) -> Path:
        return Path("the digits")

    def read(self, number: int) -> bytes:
        Image.fromarray(self.pixels[number]).save(file := io.BytesIO(), "BMP")
        return file.getvalue()


def read() -> Catalog:
    try:
        from sklearn.datasets import load_digits  # slow to import, and a folder does not need it
    except ModuleNotFoundError:
        raise InputError("the digits come with scikit-learn: pip install scikit-learn") from None

    digits = load_digits()
    store = Digits((digits.images * 255 / 16).astype(np.uint8))
    return Catalog(store.file(0), store, digits.target, [Group("train", name) for name in "0123456789"])
