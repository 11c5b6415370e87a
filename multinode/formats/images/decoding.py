"""Turn an image file's bytes into RGB pixels of eight bits."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from multinode.errors import InputError, JobError
from multinode.formats.images.catalog import Images

BACKGROUND = (128, 128, 128)  # behind what is transparent; both black and white shapes show on it


class Broken(InputError):
    """One image cannot be used, and trying again will not help."""


def read(images: Images, index: int) -> bytes:
    try:
        return images.store.read(images.numbers[index])
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Broken(f"{images.where(index)} is not a readable image: {error.strerror}") from None
    except OSError as error:  # the file system has failed, and leaving the image out would change the curve
        raise JobError(f"cannot read {images.where(index)}: {error.strerror}") from None


def load(images: Images, index: int) -> Image.Image:
    data = read(images, index)
    try:
        return decode(data)
    except MemoryError:
        raise
    except UnidentifiedImageError:
        raise Broken(f"{images.where(index)} is not a readable image: its format is unknown") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise Broken(f"{images.where(index)} is not a readable image: {error}") from None


def decode(data: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    # convert() would clip these to black and white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = from_unit_range(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def from_unit_range(values: np.ndarray) -> Image.Image:
    if values.dtype.kind != "f" or not (values.min() >= 0 and values.max() <= 1):
        raise ValueError(
            f"it has {values.dtype.name} values from {values.min():g} to {values.max():g}, so it is "
            "unclear which is white. Save it with 8 or 16 bits, or as floats from 0 to 1"
        )
    return Image.fromarray((values * 255).round().astype(np.uint8))
