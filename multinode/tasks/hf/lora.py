"""Where LoRA's adapters go."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from multinode.packages import need


def add_adapters(model: Any, rank: int, alpha: float, on_output: bool) -> Any:
    peft = need("peft", "--lora_rank")
    targets: Any = "all-linear"  # which leaves out the output layer
    if on_output:
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
        targets = sorted({name.rpartition(".")[2] for name in linear})
    config = peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=targets)
    with warnings.catch_warnings(action="ignore"):  # peft warns about GPT-2's transposed layers
        return peft.get_peft_model(model, config)


@torch.no_grad()
def nearest_token(output: Tensor, token: int) -> float:
    """How far a token's row in the output layer is from the nearest other, as a share of the rows' spread.

    Tokens that pretraining never saw have nearly the same row, and no change below a frozen output layer can
    tell them apart. SmolLM2's <|im_end|> is at 0.02 in its base model, and at 0.19 once that is tuned for
    chat. Its words are at about 1.
    """
    blocks, row = output.split(4096), output[token].float()
    mean = sum(block.float().sum(0) for block in blocks) / len(output)
    spread = torch.cat([(block.float() - mean).norm(dim=1) for block in blocks]).square().mean().sqrt()
    distances = torch.cat([(block.float() - row).norm(dim=1) for block in blocks])
    distances[token] = torch.inf
    return float(distances.min() / spread)


def describe(model: Any) -> list[str]:
    lines = []
    if hasattr(model, "get_output_embeddings") and hasattr(model.get_output_embeddings(), "lora_A"):
        lines.append(
            "The output layer has an adapter too, so that the model can learn a closing token that its base "
            "never saw. That takes memory for the logits of a whole batch (see --lora_output)."
        )
    experts = [name for name, weight in model.named_parameters() if "expert" in name and weight.dim() == 3]
    if experts and not any("expert" in name and "lora_" in name for name, _ in model.named_parameters()):
        lines.append("LoRA leaves the experts as they are, since their weights are not linear layers.")
    return lines
