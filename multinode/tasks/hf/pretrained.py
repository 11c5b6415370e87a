"""Load a pretrained model one module at a time, so that no process ever holds all of it."""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

Places = dict[str, tuple[str, str]]  # the file and the key of each tensor


class Base(NamedTuple):
    config: Any
    places: Places | None  # None if the model can be loaded only whole


def inspect(name: str, config: Any, own_output: bool) -> Base:
    files, config = weight_files(name), copy.deepcopy(config)
    model = without_weights(copy.deepcopy(config))
    if own_output and model.get_input_embeddings().weight is model.get_output_embeddings().weight:
        inputs, outputs = embeddings(model, files)
        # As from_pretrained() does, believe the files and not the config.
        if inputs is not None and outputs is not None and not torch.equal(inputs, outputs):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            model = without_weights(copy.deepcopy(config))
    return Base(config, locate(model, files))


def weight_files(model: str, local_files_only: bool = True) -> list[str]:
    """The model's safetensors files, downloaded unless `local_files_only`. Some models have none."""

    def find(name: str) -> str | None:
        options: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}
        return cached_file(model, name, local_files_only=local_files_only, **options)

    try:
        if single := find("model.safetensors"):
            return [single]
    except OSError:  # without the network, the cache cannot tell that a file is not on the Hub
        pass
    try:
        index = find("model.safetensors.index.json")
    except OSError:
        return []
    names = sorted(set(json.loads(Path(index).read_text())["weight_map"].values())) if index else []
    return [str(cached_file(model, name, local_files_only=local_files_only)) for name in names]


def without_weights(config: Any) -> Any:
    """The model with its parameters on the meta device. Computed buffers, like rotary angles, are real."""

    def to_meta(module: nn.Module, name: str, weight: Any) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with torch.device("cpu"), nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def find_tensor(files: list[str], ending: str) -> Tensor | None:
    """Find a saved tensor by its name, which may or may not have the model's prefix in the file."""
    for file in files:
        with safe_open(file, "pt") as opened:
            for key in opened.offset_keys():
                if f".{key}".endswith(f".{ending}"):
                    tensor: Tensor = opened.get_tensor(key)
                    return tensor
    return None


def embeddings(model: Any, files: list[str]) -> list[Tensor | None]:
    """The saved weights of the input embeddings and of the output layer."""
    names = {module: name for name, module in model.named_modules()}
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    prefix = f"{model.base_model_prefix}."
    return [find_tensor(files, f"{names[layer].removeprefix(prefix)}.weight") for layer in layers]


def generation_config(model: str, config: Any) -> Any:
    try:
        return GenerationConfig.from_pretrained(model, local_files_only=True)
    except OSError:
        return GenerationConfig.from_model_config(config)


def locate(model: Any, files: list[str]) -> Places | None:
    """The file and key of each of the model's tensors, or None if transformers must convert any."""
    saved: dict[str, tuple[str, list[int]]] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            saved |= {key: (file, opened.get_slice(key).get_shape()) for key in opened.offset_keys()}
    found, tensors = {}, model.state_dict(keep_vars=True)
    for name, tensor in tensors.items():
        key = name if name in saved else name.removeprefix(f"{model.base_model_prefix}.")
        if key in saved and saved[key][1] == list(tensor.shape):
            found[tensor] = saved[key][0], key  # by tensor, since a tied weight is saved under one name
    if getattr(model.config, "quantization_config", None) or any(t not in found for t in tensors.values()):
        return None
    return {name: found[tensor] for name, tensor in tensors.items()}


def load(name: str, module: nn.Module, places: Places) -> None:
    for own, tensor in [
        *module.named_parameters(name, recurse=False),
        *module.named_buffers(name, recurse=False),
    ]:
        if own in places:
            # Opened each time, since the pages of a file that stays mapped count as this process's memory.
            with safe_open(places[own][0], "pt") as opened:
                tensor.copy_(opened.get_tensor(places[own][1]))


@torch.no_grad()
def isolates_packed_samples(config: Any) -> bool:
    """Whether the model keeps packed samples apart by their position_ids, tried on one random layer."""
    small = copy.deepcopy(config)
    text = small.get_text_config()
    if kinds := getattr(text, "layer_types", None):
        if not set(kinds) <= {"full_attention", "sliding_attention"}:
            return False
        text.layer_types = kinds[:1]
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 1, 8, None
    model = AutoModelForCausalLM.from_config(small, dtype=torch.float32).eval()
    packed = model(torch.tensor([[1, 2, 3, 4]]), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)
    alone = model(torch.tensor([[3, 4]]), use_cache=False)
    error = (packed.logits[:, 2:] - alone.logits).norm() / alone.logits.norm()
    return bool(error < 1e-4) and not getattr(model, "_is_stateful", False)
