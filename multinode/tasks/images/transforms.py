"""From a decoded image to a tensor. The crops and the augmentations are timm's and torchvision's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from multinode.packages import need

Transform = Callable[[Image.Image], Tensor]
RANDAUGMENT = "rand-m9-mstd0.5-inc1"  # in timm's notation: two operations, of a magnitude near 9


def of_timm(inputs: dict[str, Any], augmentation: str, min_crop: float) -> Transform:
    """timm's transform. It returns bytes, a quarter as much as floats to send to the rank and the GPU."""
    return need("timm.data", f"--augment={augmentation}").create_transform(
        **inputs,
        is_training=augmentation != "none",
        scale=(min_crop, 1.0),
        color_jitter=None,
        auto_augment=RANDAUGMENT if augmentation == "randaugment" else None,
        normalize=False,
    )


def of_small_network(size: int, augmentation: str, min_crop: float) -> Transform:
    """The small network's transform. It returns numbers from -1 to 1, and needs timm only to augment."""

    def fit(image: Image.Image) -> Tensor:
        return torch.tensor(np.asarray(ImageOps.fit(image, (size, size)))).permute(2, 0, 1)

    crop = fit if augmentation == "none" else of_timm({"input_size": size}, augmentation, min_crop)
    return lambda image: crop(image) / 127.5 - 1
