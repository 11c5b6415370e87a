"""GPT-2. This file needs nothing but torch, so it can be copied to wherever exported weights go."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, heads: int, width: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads, self.head_size, self.dropout = heads, width // heads, dropout
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.attention_out = nn.Linear(width, width, bias=bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = nn.Linear(width, 4 * width, bias=bias)
        self.mlp_out = nn.Linear(4 * width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, self.head_size))
        mixed = self.attend(*(part.transpose(1, 2) for part in qkv.unbind(2)))
        x = x + F.dropout(self.attention_out(mixed.transpose(1, 2).flatten(2)), dropout)
        return x + F.dropout(self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)))), dropout)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The shapes are (batch, head, position, feature)."""
        return F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout * self.training, is_causal=True)


class Embeddings(nn.Module):
    """The start of a GPT as one module, for a pipeline's first stage."""

    def __init__(self, model: "GPT") -> None:
        super().__init__()
        self.tokens, self.positions, self.dropout = model.tokens, model.positions, model.dropout

    def forward(self, ids: Tensor) -> Tensor:
        return embed(self, ids)


def embed(model: "GPT | Embeddings", ids: Tensor) -> Tensor:
    return model.dropout(model.tokens(ids) + model.positions(torch.arange(ids.size(1), device=ids.device)))


class GPT(nn.Module):
    def __init__(
        self, vocab_size: int, seq_len: int, layers: int, heads: int, width: int, dropout: float, bias: bool
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(heads, width, dropout, bias) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=bias)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = embed(self, ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def initialize(name: str, module: nn.Module, layers: int) -> None:
    if isinstance(module, nn.LayerNorm):
        module.reset_parameters()
    elif isinstance(module, nn.Linear | nn.Embedding):
        # Two layers per block add to the residual stream. Scaled down, their sum does not grow with depth.
        nn.init.normal_(module.weight, std=0.02 / math.sqrt(2 * layers) if name.endswith("_out") else 0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
