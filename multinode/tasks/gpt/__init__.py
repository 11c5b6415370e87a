"""The gpt task: GPT-2's or Llama's architecture, on bytes of text or on token files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from multinode.errors import InputError
from multinode.formats import hub, sources
from multinode.formats.tally import Tally
from multinode.packages import need
from multinode.tasks import flag
from multinode.tasks.hooks import PipelineParallel, TensorParallel
from multinode.tasks.loading import overridden
from multinode.tasks.text import TextTask

if TYPE_CHECKING:  # torch is imported inside the methods, so that --help does not wait for it
    from torch import Tensor, nn

LLAMA_ONLY = ("kv_heads", "mlp_width", "rope_theta", "tie_embeddings")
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


class GPTTask(TextTask, TensorParallel, PipelineParallel):
    architecture: Literal["gpt2", "llama"] = flag("gpt2", "llama has RMSNorm, rotary positions and SwiGLU")
    seq_len: int = flag(128, "tokens of context", at_least=1)
    layers: int = flag(4, "transformer blocks", at_least=1)
    heads: int = flag(4, "attention heads", at_least=1)
    width: int = flag(128, "size of the embeddings", at_least=1)
    dropout: float = flag(0.0, "above 0, the curve depends on the number of processes", at_least=0, below=1)
    bias: bool | None = flag(None, "biases in the linear layers and the norms; gpt2 has them by default")
    kv_heads: int | None = flag(None, "llama: heads of keys and values; by default --heads", at_least=1)
    mlp_width: int | None = flag(None, "llama: size inside the MLP; by default 8/3 of --width", at_least=1)
    rope_theta: float | None = flag(None, "llama: base of the rotary positions; by default 10000", above=1)
    tie_embeddings: bool | None = flag(None, "llama: share the embeddings with the output layer")
    vocab_size: int = flag(0, "0 means 256 for text, and for token files what they say, or 50304", at_least=0)
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = flag(
        None, "of raw token files that do not say; by default uint16"
    )
    tokenizer: str | None = flag(
        None, "the one that made the token files, for export; by default what they say"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # A model that a subclass has changed may do more with its logits.
        self.builds_ours = not overridden(self, "build_model")
        if self.width % self.heads:
            raise InputError(f"--width={self.width} is not a multiple of --heads={self.heads}")
        if self.builds_llama:
            self.check_llama()
        elif given := [name for name in LLAMA_ONLY if getattr(self, name) is not None]:
            raise InputError(f"--{given[0]} applies only to --architecture=llama")
        self.bias = not self.builds_llama if self.bias is None else self.bias
        if (tokenizer := self.tokenizer) and os.path.exists(tokenizer):
            self.tokenizer = os.path.abspath(tokenizer)
        local = self.data and not any(hub.knows(name) for name, _ in sources.parse(self.data))
        first = next(iter(self.find_sources()[0].train), None) if local else None
        if first and sources.kind(first) == "tokens":
            from multinode.formats import token_files

            about = token_files.describe(first, self.token_dtype).about
            self.tokenizer = self.tokenizer or about.get("tokenizer")
            # A multiple of 128 suits tensor cores better than GPT-2's 50257.
            self.vocab_size = self.vocab_size or -(-about.get("vocab_size", 50257) // 128) * 128
        elif self.token_dtype and self.data:
            raise InputError("--token_dtype applies only to token files, which are named *.bin or *.npy")
        self.vocab_size = self.vocab_size or 256

    @property
    def builds_llama(self) -> bool:
        return self.architecture == "llama"

    def check_llama(self) -> None:
        self.kv_heads, self.rope_theta = self.kv_heads or self.heads, self.rope_theta or 10000.0
        self.mlp_width = self.mlp_width or -(-8 * self.width // (3 * 64)) * 64
        self.tie_embeddings = bool(self.tie_embeddings)
        if self.heads % self.kv_heads:
            raise InputError(f"--heads={self.heads} is not a multiple of --kv_heads={self.kv_heads}")
        if self.width // self.heads % 2:
            raise InputError("rotary positions turn pairs of features, so --width / --heads must be even")
        if self.bias:
            raise InputError("--architecture=llama has no biases: leave out --bias")

    def prepare(self) -> None:
        from multinode.formats import token_files

        every, kinds = [], set()
        for source in sources.resolve(self.data) + (sources.resolve(self.val_data) if self.val_data else []):
            kinds |= {sources.kind(file) == "tokens" for file in source.train + source.val}
            files = [f for f in [*source.train, *source.val, *source.left_out] if sources.kind(f) == "tokens"]
            described = [
                token_files.describe(file, self.token_dtype)
                for file in files
                if file.suffix.lower() == ".npy"
            ]
            token_files.refuse_unfinished(Path(source.name), described if os.path.isdir(source.name) else [])
            every += described
        if len(kinds) > 1:
            raise InputError(
                "--data and --val_data mix token files with text. Run `multinode tokenize` on the text."
            )
        token_files.refuse_mixed(every)
        super().prepare()

    def cache_key(self) -> str:
        return f"bytes {self.row_reading()}"

    def write_copy(self, files: list[Path], out: BinaryIO) -> Tally:
        from multinode.tasks.gpt import windows

        return windows.write_bytes(files, self.row_reading(), out)

    def differs_from_format_1(self) -> str | None:
        """Runs of format 1 could also read a folder with train.bin and val.bin, both as raw uint16."""
        from multinode.formats import token_files

        files = self.data_files()
        if [file.name.lower() for file in files] == ["train.bin", "val.bin"]:
            shards = [token_files.describe(file, self.token_dtype) for file in files]
            if all(shard.dtype == "<u2" and not shard.offset for shard in shards):
                return None
        return super().differs_from_format_1()

    def samples_in_files(self, files: list[Path], name: str, hold_out: bool) -> tuple[Any, Any]:
        from multinode.formats import token_files
        from multinode.tasks.gpt import windows

        found: windows.Shards
        if files and sources.kind(files[0]) == "tokens":
            found = [windows.TokenFile(token_files.describe(file, self.token_dtype)) for file in files]
        else:
            found = [windows.Text(name, self.cached_copy(files))]
        first, last = windows.windows(found, name, hold_out, self.seq_len, self.vocab_size)
        return first, last

    def build_model(self) -> nn.Module:
        from multinode.tasks.gpt import llama, model

        if self.builds_llama:
            return llama.Llama(self.llama_config())
        sizes = self.vocab_size, self.seq_len, self.layers, self.heads, self.width
        return model.GPT(*sizes, self.dropout, self.bias is not False)

    def llama_config(self) -> dict[str, Any]:
        """The model's configuration, under the names that transformers' config.json uses."""
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.seq_len,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "attention_dropout": self.dropout,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": self.tie_embeddings,
        }

    def initialize(self, name: str, module: nn.Module) -> None:
        from multinode.tasks.gpt import llama, model

        (llama if self.builds_llama else model).initialize(name, module, self.layers)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        from torch.nn.functional import cross_entropy

        from multinode.tasks import chunked_loss

        inputs, targets = batch[:, :-1], batch[:, 1:].flatten()
        output = getattr(model, "lm_head" if self.builds_llama else "head", None)
        if self.builds_ours and chunked_loss.can_chunk(output, batch.device):
            return chunked_loss.chunked_loss(output, lambda: model(inputs), targets)
        return cross_entropy(model(inputs).flatten(0, 1), targets)

    def tokens(self, batch: Tensor) -> int:
        return len(batch) * self.seq_len

    def flops_per_token(self, parameters: int) -> float:
        # As in the PaLM paper, count 6 FLOPs for each weight in a matrix product, plus those of attention.
        looked_up = self.vocab_size * (not self.tie_embeddings) if self.builds_llama else self.seq_len
        return 6 * (parameters - looked_up * self.width) + 12 * self.layers * self.width * self.seq_len

    def tensor_plan(self, model: Any) -> dict[str, Any]:
        return LLAMA_PLAN if self.builds_llama else GPT2_PLAN

    def tensor_divisors(self, model: Any) -> dict[str, int]:
        return {"--heads": self.heads} | ({"--kv_heads": self.kv_heads} if self.kv_heads else {})

    def pipeline_modules(self, model: Any) -> list[nn.Module]:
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

    @classmethod
    def exports_plain_weights(cls, stored: dict[str, Any]) -> bool:
        return cls.export is GPTTask.export and stored.get("architecture") != "llama"

    def export(self, weights: dict[str, Tensor], path: Path) -> Path:
        """Export the weights. A Llama is written as a folder that from_pretrained() can load."""
        written = super().export(weights, path)
        if not self.builds_llama or path.suffix == ".safetensors":
            return written
        config = self.llama_config() | {"bos_token_id": None, "eos_token_id": None}
        if name := self.tokenizer:
            tokenizer = need("transformers", "exporting a tokenizer").AutoTokenizer.from_pretrained(name)
            tokenizer.save_pretrained(path)
            config |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        (path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        return path
