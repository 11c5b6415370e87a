"""Models with peft's adapters, whose frozen base need not be saved, nor be held in fp32."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn


def has_adapters(net: nn.Module) -> bool:
    return any("peft_config" in vars(module) or "_peft_config" in vars(module) for module in net.modules())


def cast_frozen(net: nn.Module, dtype: torch.dtype | None) -> None:
    """Autocast would round the base's matrices in every pass, so under bf16 they are kept rounded."""
    dtype = dtype if has_adapters(net) else None
    for weight in net.parameters():
        if not weight.requires_grad and weight.is_floating_point():
            weight.data = weight.data.to(dtype if dtype and weight.dim() > 1 else torch.float32)


def checksum(weight: Tensor) -> int:
    """Of a sample of a frozen weight, the same in fp32 and in bf16. It tells one base from another."""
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
