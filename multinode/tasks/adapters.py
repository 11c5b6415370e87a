"""Models with peft's adapters, whose frozen base model does not have to be saved or kept in fp32."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn


def has_adapters(net: nn.Module) -> bool:
    return any("peft_config" in vars(module) or "_peft_config" in vars(module) for module in net.modules())


def cast_frozen(net: nn.Module, dtype: torch.dtype | None) -> None:
    """Store a base model's frozen matrices in `dtype`, since autocast would round them in every pass."""
    dtype = dtype if has_adapters(net) else None
    for weight in net.parameters():
        if not weight.requires_grad and weight.is_floating_point():
            weight.data = weight.data.to(dtype if dtype and weight.dim() > 1 else torch.float32)


def checksum(weight: Tensor) -> int:
    """A checksum of part of a frozen weight, to tell base models apart. It is equal in fp32 and bf16."""
    values = weight.detach().flatten()
    return zlib.crc32(values[:: max(1, len(values) // 1024)].bfloat16().float().cpu().numpy().tobytes())


def scales(net: nn.Module) -> list[float]:
    """The factors by which LoRA's layers multiply their adapters. No checkpoint holds them."""
    found = (vars(module).get("scaling") for module in net.modules())
    return sorted({float(scale) for one in found if isinstance(one, dict) for scale in one.values()})


def merged(model: Any) -> Any:
    """A peft model with its adapters folded into the weights."""
    output: Any = getattr(model, "get_output_embeddings", lambda: None)()
    if hasattr(output, "lora_A") and output.weight is model.get_input_embeddings().weight:
        # Folding this adapter into a tied weight would change the embeddings too.
        output.base_layer.weight = nn.Parameter(output.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()
