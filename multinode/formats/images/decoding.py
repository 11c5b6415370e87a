"""Turn an image file's bytes into RGB pixels of eight bits."""

import io
import math
import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from multinode import packages
from multinode.errors import InputError, JobError
from multinode.formats.images.catalog import Images

packages.require("reading images", "pillow")

BACKGROUND = (128, 128, 128)  # behind what is transparent; both black and white shapes show on it
DIM = 2**14  # 16-bit values that all stay below this may be those of a sensor with 8 to 14 bits


class Broken(InputError):
    """One image cannot be used, and trying again will not help."""


class Unclear(Broken):
    """The image's pixel values cannot be scaled without --pixel_range."""


class Scale(NamedTuple):
    """How values of more than eight bits become bytes."""

    range: tuple[float, float] | None = None  # the values of black and of white
    legacy: bool = False  # whether 16-bit values are taken to fill their range, however small they are


def parse_range(text: str) -> tuple[float, float]:
    try:
        black, white = map(float, text.split(","))
    except ValueError:
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise InputError(f"--pixel_range={text}: expected the values of black and of white, as in 0,4095")
    return black, white


def read(images: Images, index: int) -> bytes:
    try:
        return images.store.read(images.numbers[index])
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Broken(f"{images.where(index)} is not a readable image: {error.strerror}") from None
    # The file system has failed, not the image. Leaving the image out would change the loss curve.
    except OSError as error:
        raise JobError(f"cannot read {images.where(index)}: {error.strerror}") from None


def load(images: Images, index: int, scale: Scale) -> Image.Image:
    data = read(images, index)
    try:
        return decode(data, scale)
    except MemoryError:
        raise
    except Unclear as error:
        raise Unclear(f"{images.where(index)} {error}") from None
    except UnidentifiedImageError:
        why = "its format is unknown" if data else "it is empty"
        raise Broken(f"{images.where(index)} is not a readable image: {why}") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise Broken(f"{images.where(index)} is not a readable image: {error}") from None


def decode(data: bytes, scale: Scale) -> Image.Image:
    image: Any = Image.open(io.BytesIO(data))
    careful = scale.range or not scale.legacy
    if careful and image.format == "TIFF":
        refuse_garbled(image)
    # Pillow keeps only the high byte of a 16-bit colour. `tile` reveals the depth only before loading.
    deep_colour = careful and image.format in ("PNG", "TIFF") and ";16" in str(image.tile)
    upright(image)
    # Pillow's convert() would clip values of more than eight bits, and not scale them.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = Image.fromarray(as_bytes(np.asarray(image).astype(np.uint16), scale))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(as_bytes(np.asarray(image), scale))
    elif deep_colour:
        values = np.asarray(image).astype(np.uint16) << 8
        if scale.range or values[..., :3].max() < DIM:
            image.frombytes(as_bytes(values | low_bytes(data), scale).tobytes())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def as_bytes(values: np.ndarray, scale: Scale) -> np.ndarray:
    colours = values[..., :3] if values.ndim == 3 else values
    least, most = colours.min(), colours.max()
    if np.isnan(most):
        raise ValueError("some of its values are NaN")
    if scale.range:
        black, white = scale.range
        return (((values - np.float64(black)) / (white - black)).clip(0, 1) * 255).round().astype(np.uint8)
    if values.dtype == np.uint16 and (scale.legacy or not 0 < most < DIM):
        return (values >> 8).astype(np.uint8)
    if values.dtype.kind == "f" and least >= 0 and most <= 1:
        return (values * 255).round().astype(np.uint8)
    raise Unclear(
        f"has {values.dtype.name} values from {least:g} to {most:g}, so it is unclear which is white. Give "
        "the values of black and of white, as in --pixel_range=0,4095 for 12 bits or 0,65535 for 16"
    )


def refuse_garbled(tiff: Any) -> None:
    """Refuse the kinds of TIFF file for which Pillow returns wrong values without an error."""
    compressed = tiff.info["compression"] != "raw"
    if tiff.mode in ("I", "F") and compressed and tiff.tag_v2.prefix == b"MM":
        raise ValueError("Pillow misreads compressed big-endian numbers. Save it as little-endian")
    if in_planes(tiff) and not compressed and 16 in tiff.tag_v2.get(BITSPERSAMPLE, ()):
        raise ValueError("Pillow misreads colour planes of 16 bits. Save it with the colours interleaved")


def in_planes(image: Any) -> bool:
    return (
        image.format == "TIFF" and len(image.getbands()) > 1 and image.tag_v2.get(PLANAR_CONFIGURATION) == 2
    )


def low_bytes(data: bytes) -> np.ndarray:
    """The low bytes of a 16-bit colour image. Pillow returns them only if told the opposite byte order."""

    def swapped(layout: Any) -> Any:
        if isinstance(layout, tuple):
            return swapped(layout[0]), *layout[1:]
        return re.sub(";16[BLN]", lambda order: ";16L" if order[0] == ";16B" else ";16B", layout)

    image: Any = Image.open(io.BytesIO(data))
    if in_planes(image) or "LA;16" in str(image.tile):
        raise ValueError("Pillow reads only 8 of its 16 bits. Save it as plain grey, or as interleaved RGB")
    image.tile = [tuple.__new__(type(tile), (*tile[:3], swapped(tile[3]))) for tile in image.tile]
    return np.asarray(upright(image))
