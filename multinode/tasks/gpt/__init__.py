"""The gpt task: GPT-2's architecture, on bytes of text or on token files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from multinode import InputError, Task, flag

if TYPE_CHECKING:  # torch is imported inside the methods, so that --help does not wait for it
    from torch import Tensor, nn


class GPTTask(Task):
    data: Path | None = flag(
        None, "a text file, a folder of them, or a folder with train.bin and val.bin; else Python's source"
    )
    seq_len: int = flag(128, "tokens of context", at_least=1)
    layers: int = flag(4, "transformer blocks", at_least=1)
    heads: int = flag(4, "attention heads", at_least=1)
    width: int = flag(128, "size of the embeddings", at_least=1)
    dropout: float = flag(0.0, "above 0, the curve depends on the number of processes", at_least=0, below=1)
    bias: bool = flag(True, "biases in the linear layers and the norms, as GPT-2 has")
    vocab_size: int = flag(0, "0 means 256 for text, and GPT-2's padded to 50304 for token files", at_least=0)

    perplexity = True

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"--width={self.width} is not a multiple of --heads={self.heads}")
        if self.data and not self.data.exists():
            raise InputError(f"--data: {self.data} does not exist")
        # 50304 is a multiple of 128, which suits tensor cores better than GPT-2's 50257.
        self.vocab_size = self.vocab_size or (50304 if self.data and token_files(self.data) else 256)

    def prepare(self) -> None:
        self.datasets()  # makes the clean copy of any file with Windows line ends

    def datasets(self) -> tuple[Any, Any]:
        from multinode.tasks.gpt import tokens

        return tokens.load(self.data, self.seq_len, self.vocab_size)

    def build_model(self) -> nn.Module:
        from multinode.tasks.gpt.model import GPT

        return GPT(
            self.vocab_size, self.seq_len, self.layers, self.heads, self.width, self.dropout, self.bias
        )

    def initialize(self, name: str, module: nn.Module) -> None:
        from multinode.tasks.gpt.model import initialize

        initialize(name, module, self.layers)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def tokens(self, batch: Tensor) -> int:
        return len(batch) * self.seq_len

    def flops_per_token(self, parameters: int) -> float:
        # As in the PaLM paper: 6 for each weight that multiplies, and attention's two products.
        return 6 * (parameters - self.seq_len * self.width) + 12 * self.layers * self.width * self.seq_len


def token_files(folder: Path) -> dict[str, Path]:
    """train.bin and val.bin, as far as the folder has them."""
    entries = folder.iterdir() if folder.is_dir() else []
    return {path.stem.lower(): path for path in entries if path.name.lower() in ("train.bin", "val.bin")}
