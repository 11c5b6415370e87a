"""Llama, with grouped-query attention. It needs only torch, and its parameters have transformers' names."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def rotate(x: Tensor, theta: float) -> Tensor:
    """Rotary positions: pairs of features turn by an angle that grows with the position."""
    length, size = x.shape[-2:]
    speeds = theta ** -(torch.arange(0, size, 2, device=x.device) / size)
    # The angles are in fp32, since bf16 cannot represent large positions exactly.
    angles = torch.arange(length, device=x.device)[:, None] * speeds
    (first, second), cos, sin = x.float().chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.theta, self.dropout = config["rope_theta"], config["attention_dropout"]
        width = config["hidden_size"]
        self.head_size = width // config["num_attention_heads"]
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, config["num_key_value_heads"] * self.head_size, bias=False)
        self.v_proj = nn.Linear(width, config["num_key_value_heads"] * self.head_size, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in projected)
        return self.o_proj(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The shapes are (batch, head, position, feature). Several heads of q share one of k and v."""
        q, k, dropout = rotate(q, self.theta), rotate(k, self.theta), self.dropout * self.training
        # On CUDA, only the flash and cuDNN kernels take shared heads. They run neither in fp32 nor on the
        # older GPUs that train in fp16, and torch would fall back to keeping the whole matrix of scores.
        if q.dtype != torch.bfloat16 and (repeats := q.size(1) // k.size(1)) > 1:
            k, v = k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=True)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.mlp = MLP(config["hidden_size"], config["intermediate_size"])

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x)
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        """`config` is what the exported config.json holds."""
        super().__init__()
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)
        if config["tie_word_embeddings"]:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.model(ids))


def initialize(name: str, module: nn.Module, layers: int) -> None:
    if isinstance(module, nn.RMSNorm):
        module.reset_parameters()
    elif isinstance(module, nn.Linear | nn.Embedding):
        # Two layers per block add to the residual stream. Scaled down, their sum does not grow with depth.
        adds = name.endswith(("o_proj", "down_proj"))
        nn.init.normal_(module.weight, std=0.02 / math.sqrt(2 * layers) if adds else 0.02)
