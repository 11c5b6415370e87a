"""timm's models: find one, build it for the data's classes, and describe it for an export."""

import difflib
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from multinode.errors import InputError
from multinode.formats import hub
from multinode.packages import need

T = TypeVar("T")
# These keys of timm's pretrained_cfg still hold after training. The rest describe the original weights.
EXPORTED = ("fixed_input_size", "first_conv", "classifier", "license")


class TimmModel:
    def __init__(self, name: str, image_size: int | None) -> None:
        self.name, timm = name, need("timm", f"--model={name}")
        self.source, self.config = self.from_cache_or_hub(lambda: find(timm, name))
        self.settings = self.config["pretrained_cfg"]
        # The size, the statistics and the crop that the model expects.
        self.inputs = timm.data.resolve_data_config({"img_size": image_size}, self.settings)
        if self.inputs["input_size"][0] != 3:
            raise InputError(f"--model={name} does not take RGB images")
        self.arguments = dict(self.config.get("model_args", {}))
        if image_size and self.settings.get("fixed_input_size"):  # a ViT's positions depend on the size
            self.arguments["img_size"] = image_size

    def from_cache_or_hub(self, load: Callable[[], T]) -> T:
        """Call `load` offline first, since without internet a request to the Hub takes minutes to fail."""
        from huggingface_hub import constants

        was_offline = constants.HF_HUB_OFFLINE
        for offline in (True, was_offline):
            constants.HF_HUB_OFFLINE = offline
            try:
                return load()
            except OSError as error:
                problem = str(error).splitlines()[0]
            except (ValueError, RuntimeError, TypeError) as error:  # a wrong tag or an unknown argument
                raise InputError(f"cannot load --model={self.name}: {error}") from None
            finally:
                constants.HF_HUB_OFFLINE = was_offline
        raise InputError(
            f"cannot load --model={self.name}: {problem} If this node has no internet, run the same flags "
            "with --dry_run on a login node first."
        )

    def create(self, **arguments: Any) -> Any:
        import timm

        return self.from_cache_or_hub(lambda: timm.create_model(self.source, **self.arguments | arguments))

    def fetch(self) -> None:
        if not os.path.isdir(self.name):
            self.create(pretrained=True)

    def build(self, classes: list[str], pretrained: bool, drop_path: float, channels_last: bool) -> nn.Module:
        model = self.create(pretrained=pretrained, num_classes=len(classes), drop_path_rate=drop_path or None)
        # timm keeps the pretrained head whenever the number of classes fits, even if the classes differ.
        if pretrained and len(classes) == self.settings.get("num_classes") and not self.knows(classes):
            model.reset_classifier(len(classes))
        for name in ("mean", "std"):
            values = 255 * torch.tensor(self.inputs[name]).view(3, 1, 1)
            model.register_buffer(f"pixel_{name}", values, persistent=False)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        model.register_forward_pre_hook(functools.partial(normalize, layout))
        return model

    def order_of(self, classes: list[str]) -> list[str]:
        """The classes in the pretrained head's order, or [] if that head has other classes."""
        from timm.data import ImageNetInfo, infer_imagenet_subset

        names = self.config.get("label_names")
        if not names and (subset := infer_imagenet_subset(self.settings)):
            names = ImageNetInfo(subset).label_names()
        # The names come first, since they may be numbers in another order.
        orders = (list(names or []), [str(label) for label in range(self.settings.get("num_classes", 0))])
        return next((order for order in orders if sorted(order) == sorted(classes)), [])

    def knows(self, classes: list[str]) -> bool:
        return self.order_of(classes) == classes

    def describe(self, classes: list[str], pretrained: bool) -> str:
        head = "their own head" if self.knows(classes) else f"a new head for {len(classes):,} classes"
        weights = f"pretrained weights with {head}" if pretrained else "random weights (see --weights)"
        _, height, width = self.inputs["input_size"]
        return f"{self.config['architecture']} takes images of {height} x {width}, and starts from {weights}."

    def fits(self, weights: dict[str, Tensor], classes: list[str]) -> bool:
        own = self.create(num_classes=len(classes)).state_dict()
        return own.keys() == weights.keys() and all(own[name].shape == weights[name].shape for name in own)

    def write_config(self, classes: list[str], folder: Path) -> None:
        """With this beside the weights, timm.create_model("local-dir:FOLDER", pretrained=True) works."""
        settings = {name: self.settings[name] for name in EXPORTED if name in self.settings} | self.inputs
        config = {
            "architecture": self.config["architecture"],
            "num_classes": len(classes),
            "label_names": classes,
            "model_args": self.arguments,
            "pretrained_cfg": settings | {"num_classes": len(classes)},
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def find(timm: Any, name: str) -> tuple[str, dict[str, Any]]:
    """The name that create_model() takes, and what a config.json says of the model."""
    if os.path.isdir(name):
        source, file = f"local-dir:{name}", Path(name) / "config.json"
    elif hub.could_be_name(repository := name.removeprefix("hf-hub:")):
        source = f"hf-hub:{repository}"
        file = Path(need("huggingface_hub", name).hf_hub_download(repository, "config.json"))
    elif timm.is_model(name):
        settings = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        return name, {"architecture": name.partition(".")[0], "pretrained_cfg": settings.to_dict()}
    else:
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1)
        advice = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"--model={name} is neither a folder nor one of timm's models.{advice}")
    config = json.loads(file.read_text()) if file.exists() else {}
    if not config.keys() >= {"architecture", "pretrained_cfg"}:
        raise InputError(f"--model={name} has no config.json as timm writes it")
    if "num_classes" in config:  # timm prefers this value to the one in pretrained_cfg
        config["pretrained_cfg"]["num_classes"] = config["num_classes"]
    return source, config


def normalize(layout: torch.memory_format, model: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Bytes become the numbers that the model expects only here, on the device. Floats pass as they are.

    A convolution follows the layout of its input. So the weights can stay contiguous, as sharding needs.
    """
    pictures = inputs[0].contiguous(memory_format=layout)
    if pictures.dtype == torch.uint8:
        pictures = (pictures - model.pixel_mean) / model.pixel_std
    return pictures, *inputs[1:]
