"""transformers' "sdpa" attention, changed so that its memory is not quadratic in fp32 and fp16."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# These stand in for a module, so that its heads are not repeated a second time. Passing is_causal as an
# argument would not do: transformers 4 then masks the single query of a step of generate() too.
UNGROUPED: dict[bool, Any] = {causal: SimpleNamespace(is_causal=causal) for causal in (False, True)}


def sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Any:
    # On CUDA, only the flash and cuDNN kernels take shared heads. They run neither in fp32 nor on the
    # older GPUs that train in fp16, and torch would fall back to keeping the whole matrix of scores.
    if value.dtype != torch.bfloat16 and (repeats := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        module = UNGROUPED[bool(getattr(module, "is_causal", True))]
    return sdpa_attention_forward(module, query, key, value, *more, **options)
