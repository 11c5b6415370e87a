"""How the two built-in architectures are split by tensor, pipeline and context parallel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from multinode.tasks.hooks import PipelineParallel, TensorParallel

if TYPE_CHECKING:
    from torch import Tensor, nn

GPT2_PLAN = {
    "tokens": "embedding",
    "blocks.*.qkv": "stacked_qkv",
    "blocks.*.attention_out": "rowwise",
    "blocks.*.mlp_in": "colwise",
    "blocks.*.mlp_out": "rowwise",
    "head": "logits",
}
LLAMA_PLAN = {
    "model.embed_tokens": "embedding",
    **{f"model.layers.*.self_attn.{name}_proj": "colwise" for name in "qkv"},
    "model.layers.*.self_attn.o_proj": "rowwise",
    "model.layers.*.mlp.gate_proj": "colwise",
    "model.layers.*.mlp.up_proj": "colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
    "lm_head": "logits",
}


class ParallelGPT(TensorParallel, PipelineParallel):
    def tensor_plan(self: Any, model: Any) -> dict[str, Any]:
        return LLAMA_PLAN if self.builds_llama else GPT2_PLAN

    def tensor_divisors(self: Any, model: Any) -> dict[str, int]:
        return {"--heads": self.heads} | ({"--kv_heads": self.kv_heads} if self.builds_llama else {})

    def pipeline_modules(self: Any, model: Any) -> list[nn.Module]:
        from multinode.tasks.gpt.model import Embeddings

        if self.builds_llama:
            return [model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head]
        return [Embeddings(model), *model.blocks, model.norm, model.head]

    def pipeline_input(self, batch: Tensor) -> Tensor:
        return batch[:, :-1]

    def pipeline_loss(self, output: Tensor, batch: Tensor) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(output.flatten(0, 1), batch[:, 1:].flatten())

    def context_part(self, batch: Tensor, part: int, parts: int) -> Tensor:
        """One part of each sequence, with the token after it as its last target."""
        length = (batch.size(1) - 1) // parts
        return batch[:, part * length : (part + 1) * length + 1].contiguous()
