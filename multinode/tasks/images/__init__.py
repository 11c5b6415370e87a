"""The images task: a small convolutional network or any of timm's models, trained to classify images."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor, nn

from multinode.errors import InputError, JobError
from multinode.formats import images
from multinode.formats.images import decoding, digits, division
from multinode.formats.images.catalog import Catalog, Images
from multinode.formats.images.reading import NO_SPLIT, Reading
from multinode.tasks import Task, flag
from multinode.tasks.blocks import in_stages
from multinode.tasks.images import mixing, samples, transforms
from multinode.tasks.images.timm_models import TimmModel
from multinode.tasks.loading import overridden

SIZE = 32  # the default side of the small network's images, in pixels


class ImagesTask(Task):
    data: Path | None = flag(None, "class folders, a table of paths and labels, or shards; by default digits")
    val_data: Path | None = flag(None, "images to validate on, in any of those forms")
    image_field: str | None = flag(None, "the column with the image or its path, if it has no usual name")
    label_field: str | None = flag(None, "the column with the label, if it has no usual name")
    split_field: str | None = flag(None, "the column with the split, if it is not `split`; or none")
    class_folder: Literal["first", "last"] | None = flag(
        None, "which folder of an image's path is its class, where that is unclear"
    )
    pixel_range: str | None = flag(None, "black and white in images of more than 8 bits, as in 0,4095")
    legacy_images: bool = flag(False, "read the images as version 0.3 did; its runs have this set")
    model: str | None = flag(None, "a timm name, a name on the Hub or a folder; by default a small network")
    weights: Literal["random", "pretrained"] = flag("random", "what --model starts from")
    image_size: int | None = flag(
        None, "the side of the square that the model sees; by default its own, or 32", at_least=4
    )
    width: int = flag(32, "channels of the small network's first layer", at_least=1)
    augment: Literal["auto", "none", "crop", "randaugment"] = flag(
        "auto", "crop is a random crop and flip, and randaugment adds to that; auto is crop with --model"
    )
    min_crop: float = flag(0.08, "the least share of an image that a crop keeps", above=0, at_most=1)
    label_smoothing: float = flag(0.0, "the share spread over all classes", at_least=0, below=1)
    mixup: float = flag(0.0, "Mixup's alpha, such as 0.2; 0 turns it off", at_least=0)
    cutmix: float = flag(0.0, "CutMix's alpha, such as 1; 0 turns it off", at_least=0)
    drop_path: float = flag(0.0, "the rate of stochastic depth in --model", at_least=0, below=1)
    channels_last: bool = flag(True, "give --model its images in the layout that convolutions are fastest in")

    stored_classes = list[str]()  # set by use_classes(); an annotation would make it a flag

    def __post_init__(self) -> None:
        if self.model and os.path.isdir(folder := os.path.expanduser(self.model)):
            self.model = os.path.abspath(folder)  # so that the run resumes from anywhere
        if not self.model:
            self.image_size = self.image_size or SIZE
            self.refuse(["weights", "drop_path", "channels_last"], "with --model")
        else:
            self.refuse(["width"], "without --model")
        if self.augmentation == "none":
            self.refuse(["min_crop"], "with --augment")
        if self.pixel_range:
            decoding.parse_range(self.pixel_range)

    def refuse(self, names: list[str], condition: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(type(self), name):  # the class attribute is the default
                raise InputError(f"--{name} applies only {condition}")

    @property
    def augmentation(self) -> str:
        return self.augment if self.augment != "auto" else "crop" if self.model else "none"

    @property
    def loads_weights(self) -> bool:
        return self.weights == "pretrained" and not self.stored_classes  # a stored run brings its own

    @property
    def mixes_pairs(self) -> bool:
        """Whether Mixup or CutMix is on, in which case a batch must have an even size."""
        return bool(self.mixup or self.cutmix)

    @functools.cached_property
    def timm_model(self) -> TimmModel | None:
        return TimmModel(self.model, self.image_size) if self.model else None

    @functools.cached_property
    def catalogs(self) -> tuple[Catalog, Catalog | None]:
        if not self.data:
            self.refuse(["val_data", "pixel_range", *Reading._fields[:-1]], "with --data")
            return digits.read(), None
        reading = Reading(*(getattr(self, name) for name in Reading._fields))
        found = [images.find(path, reading) for path in (self.data, self.val_data) if path]
        images.refuse_idle_flags(reading, found)
        return found[0], found[1] if self.val_data else None

    @functools.cached_property
    def splits(self) -> tuple[Images, Images]:
        """The training and validation splits as the data define them. The second may be empty."""
        train, val = division.divide(*self.catalogs, self.legacy_images)
        if self.timm_model and not self.legacy_images and (order := self.timm_model.order_of(train.classes)):
            return train.with_classes(order), val.with_classes(order)
        return train, val

    @functools.cached_property
    def final_splits(self) -> tuple[Images, Images]:
        train, val = self.splits
        # The digits keep the split that the manual's figures were measured on.
        return (train, val) if len(val) else division.hold_out(train, self.legacy_images or not self.data)

    @property
    def pixel_scale(self) -> decoding.Scale:
        given = decoding.parse_range(self.pixel_range) if self.pixel_range else None
        return decoding.Scale(given, self.legacy_images)

    def prepare(self) -> None:
        """List the images and fetch the weights, so that the other ranks find both in the caches."""
        if self.timm_model and self.loads_weights:
            self.timm_model.fetch()
        if overridden(self, "datasets"):
            self.datasets()
        else:
            for split in self.splits:
                samples.refuse_many_broken(split, self.pixel_scale)

    def transform(self, augmentation: str) -> transforms.Transform:
        if self.timm_model:
            return transforms.of_timm(self.timm_model.inputs, augmentation, self.min_crop)
        size = (self.image_size or SIZE) if self.data else digits.SIZE
        return transforms.of_small_network(size, augmentation, self.min_crop)

    def datasets(self) -> tuple[Any, Any]:
        train, val = self.final_splits
        if not len(val):
            raise InputError(
                f"--data: the {len(train.classes):,} classes of {self.data} have too few images to hold any "
                "out. Pass --val_data, or name another column of labels with --label_field."
            )
        training: Any = samples.Training(train, self.pixel_scale, self.transform(self.augmentation))
        if self.mixes_pairs:
            training = mixing.ToMix(training, self.mixup, self.cutmix)
        return training, samples.Pictures(val, self.pixel_scale, self.transform("none"))

    def dataset_to_predict(self, data: Path) -> Any:
        catalog = images.find(data, Reading(self.image_field, split_field=NO_SPLIT))
        samples.refuse_many_broken(catalog.whole(), self.pixel_scale, share=0.5)
        others = catalog.describe_others()
        return samples.Pictures(catalog.whole(), self.pixel_scale, self.transform("none"), others)

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], mixing.Sample):
            return mixing.mix_pairs(samples, len(self.class_names()))
        return super().collate(samples)

    def use_classes(self, names: list[str]) -> None:
        self.stored_classes = names

    def classes(self) -> list[str] | None:
        return self.stored_classes or (None if overridden(self, "datasets") else self.splits[0].classes)

    def class_names(self) -> list[str]:
        """The classes that the model is built for, even if a subclass has datasets of its own."""
        return self.classes() or self.splits[0].classes

    def data_files(self) -> Sequence[Path]:
        return samples.files_of(*self.splits) if self.data and self.classes() else []

    def describe(self, model: Any, dry_run: bool) -> list[str]:
        lines = []
        if self.timm_model and not overridden(self, "build_model"):
            lines.append(self.timm_model.describe(self.class_names(), self.loads_weights))
        if not (self.data and self.classes()):
            return lines
        lines += division.describe(*self.catalogs, *self.final_splits)
        if self.legacy_images:
            lines.append("  This run keeps the split, the classes and the pixels that version 0.3 gave it.")
            doubts = division.doubts(*self.catalogs, self.splits[0])
            lines += [f"  Warning: a new run would stop here. {doubt}" for doubt in doubts]
        return lines

    def reads_differently(self, stored: dict[str, Any]) -> str | None:
        if not (self.data and self.classes()) or not stored.get("legacy_data", True):
            return None
        if len(self.splits[1]):
            return "the run knew no splits"
        for file in self.data_files():
            with Image.open(file) as image:
                if image.has_transparency_data or image.mode in ("I", "F"):
                    return f"the run gave {file} no background, or did not scale its values"
        return None

    def build_model(self) -> nn.Module:
        if not self.timm_model:
            return small_network(self.width, len(self.class_names()))
        return self.timm_model.build(
            self.class_names(), self.loads_weights, self.drop_path, self.channels_last
        )

    def blocks(self, model: Any) -> list[nn.Module]:
        if self.model:
            return in_stages(model)
        if not isinstance(model, nn.Sequential):
            return super().blocks(model)
        return [layer for layer in model if isinstance(layer, nn.Sequential)]

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        pictures, labels = batch
        smoothing = self.label_smoothing if model.training else 0.0
        return nn.functional.cross_entropy(model(pictures), labels, label_smoothing=smoothing)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        pictures, labels = batch
        logits = model(pictures)
        values = {"accuracy": (logits.argmax(1) == labels).float().mean()}
        if logits.shape[1] > 5:
            values["top5_accuracy"] = (logits.topk(5).indices == labels[:, None]).any(1).float().mean()
        return values

    def predict(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Any]:
        pictures, labels = batch
        probabilities, broken = model(pictures).float().softmax(1), labels == samples.BROKEN
        if not probabilities[~broken].isfinite().all():  # argmax() would take NaN for the first class
            raise JobError(
                "the model's outputs are not finite. If the run diverged, take an earlier checkpoint."
            )
        classes = self.class_names()
        best = zip(probabilities.argmax(1).tolist(), broken.tolist(), strict=True)
        return {
            "class": [None if is_broken else classes[label] for label, is_broken in best],
            "probabilities": probabilities.masked_fill(broken[:, None], torch.nan),
        }

    @classmethod
    def exports_plain_weights(cls, stored: dict[str, Any]) -> bool:
        return not stored.get("model") and cls.export is ImagesTask.export

    def export(self, weights: dict[str, Tensor], path: Path) -> Path:
        written = super().export(weights, path)
        # A subclass may have changed the model, so that timm could not load it.
        if written == path or not self.timm_model or not self.timm_model.fits(weights, self.class_names()):
            return written
        self.timm_model.write_config(self.class_names(), path)
        return path


def small_network(width: int, classes: int) -> nn.Module:
    def block(before: int, after: int) -> nn.Module:
        # Unlike BatchNorm, GroupNorm gives the same loss curve however a step is divided into batches.
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(1, after), nn.ReLU())

    layers = [block(3, width), block(width, 2 * width), nn.MaxPool2d(2), block(2 * width, 2 * width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32 * width, classes))
