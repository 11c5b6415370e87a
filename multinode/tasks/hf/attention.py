"""transformers' "sdpa" attention, in a form whose memory is not quadratic in fp32 and fp16 either."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

UNGROUPED: Any = SimpleNamespace()  # in place of a module, so that its heads are not repeated a second time


def sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    # On CUDA, only the flash and cuDNN kernels take shared heads. They run neither in fp32 nor on the
    # older GPUs that train in fp16, and torch would fall back to keeping the whole matrix of scores.
    if value.dtype != torch.bfloat16 and (repeats := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        if options.get("is_causal") is None:
            options["is_causal"] = getattr(module, "is_causal", True)
        module = UNGROUPED
    return sdpa_attention_forward(module, query, key, value, *more, **options)
