"""Mixup and CutMix that do not depend on how a step's samples are divided into batches.

timm mixes a batch with its own reverse, so its pairs change with the batch size. Here the first sample is
paired with the second, the third with the fourth, and so on. No batch of an even size separates those.
"""

import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate


class Sample(NamedTuple):
    picture: Tensor
    label: int
    own: float  # the share of this picture that stays in the mix
    box: tuple[int, int, int, int] | None  # for CutMix: the top, bottom, left and right of what is replaced


@dataclass
class ToMix:
    """A dataset whose samples also say how they are to be mixed, drawn from each sample's own seed."""

    pictures: Any
    mixup: float
    cutmix: float

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Sample:
        picture, label = self.pictures[index]
        if not self.cutmix or (self.mixup and random.random() < 0.5):
            return Sample(picture, label, random.betavariate(self.mixup, self.mixup), None)
        side, (height, width) = math.sqrt(random.betavariate(self.cutmix, self.cutmix)), picture.shape[1:]
        (top, bottom), (left, right) = stretch(height, side), stretch(width, side)
        own = 1 - (bottom - top) * (right - left) / (height * width)
        return Sample(picture, label, own, (top, bottom, left, right))


def stretch(length: int, share: float) -> tuple[int, int]:
    middle, half = random.randrange(length), int(length * share / 2)
    return max(0, middle - half), min(length, middle + half)


def mix_pairs(samples: list[Sample], classes: int) -> list[Tensor]:
    """The mixed pictures, and for each of them a soft label with the share of every class."""
    pictures, shares = (
        default_collate([sample.picture for sample in samples]),
        torch.zeros(len(samples), classes),
    )
    for place, sample in enumerate(samples):
        other = samples[min(place ^ 1, len(samples) - 1)]  # the checks before training collate one sample
        if sample.box:
            top, bottom, left, right = sample.box
            pictures[place, :, top:bottom, left:right] = other.picture[:, top:bottom, left:right]
        else:
            mixed = other.picture.float().lerp(sample.picture.float(), sample.own)
            pictures[place] = mixed if pictures.is_floating_point() else mixed.round()
        shares[place, sample.label] += sample.own
        shares[place, other.label] += 1 - sample.own
    return [pictures, shares]
