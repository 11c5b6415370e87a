"""The plan for tensor parallel that a model of transformers carries in its config."""

import fnmatch
from typing import Any

from multinode.errors import InputError
from multinode.tasks.adapters import has_adapters


def plan(model: Any) -> dict[str, str]:
    if has_adapters(model):
        raise InputError("--tensor_parallel cannot split LoRA's layers. Use --strategy=fsdp without it.")
    if not (own := getattr(model.config, "base_model_tp_plan", None)):
        raise InputError(
            f"transformers has no plan for --tensor_parallel of {model.config.model_type}. "
            "Use --strategy=fsdp without it."
        )
    names = {module: name for name, module in model.named_modules()}
    styles = {f"{model.base_model_prefix}.{pattern}": style for pattern, style in own.items()}
    styles |= {
        names[model.get_input_embeddings()]: "embedding",
        names[model.get_output_embeddings()]: "logits",
    }
    # Inside attention or an MLP, a rank sees only its own heads. A weight there that the plan leaves out
    # would silently get only a part of its gradient.
    split = {pattern.rpartition(".")[0] + ".*" for pattern, style in styles.items() if style == "colwise"}
    for name, _ in model.named_parameters():
        inside = any(fnmatch.fnmatch(name, pattern) for pattern in split)
        if inside and not any(fnmatch.fnmatch(name, f"{pattern}.*") for pattern in styles):
            raise InputError(
                f"the plan of transformers for --tensor_parallel leaves out {name}. "
                "Use --strategy=fsdp without it."
            )
    return styles
