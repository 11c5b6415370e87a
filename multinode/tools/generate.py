"""multinode generate: sample text from a language model's checkpoint, in one process."""

import sys
from pathlib import Path
from typing import Any

import torch

from multinode.checkpoint import load
from multinode.errors import InputError
from multinode.packages import need
from multinode.tasks.gpt import GPTTask
from multinode.tasks.text import TextTask
from multinode.tools.stored import open_stored, rebuild, stored_task, which_checkpoint


def main(
    run: Path,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    chat: bool,
    tokenizer: str | None,
) -> None:
    if tokens < 1 or top_k < 0 or not 0 <= temperature < float("inf"):
        raise InputError("--tokens must be 1 or more, and --temperature and --top_k 0 or more")
    folder, stored, checkpoint = open_stored(run)
    task: Any = stored_task(folder, stored, lambda kind: issubclass(kind, TextTask))
    if not isinstance(task, TextTask):
        raise InputError(f"generate needs a run of the gpt or the hf task, and {run} has {stored['task']}")
    template = load_template(task, tokenizer)
    codec = template and template.tokenizer
    if not codec and stored["vocab_size"] != 256:
        raise InputError("this run's token files do not name their tokenizer: pass --tokenizer")
    if chat and not (codec and codec.chat_template):
        raise InputError("--chat needs a tokenizer with a chat template")
    if words := which_checkpoint(folder, stored, checkpoint):
        print(words, file=sys.stderr)
    if chat:
        prompt = template.prompt([{"role": "user", "content": prompt}])
    stops = template.stop_ids() if template else []
    ids = (
        codec.encode(prompt or "\n", add_special_tokens=not chat)
        if codec
        else list((prompt or "\n").encode(errors="surrogateescape"))
    )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, start = rebuild(task, stored, load.read_weights(checkpoint)).to(device), len(ids)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(tokens):
        with torch.no_grad():
            output = model(torch.tensor([ids[-stored["seq_len"] :]], device=device))
        logits = getattr(output, "logits", output)[0, -1, : len(codec) if codec else None].float().cpu()
        best, candidates = logits.topk(min(top_k or len(logits), len(logits)) if temperature else 1)
        ids.append(
            int(candidates[torch.multinomial((best / (temperature or 1)).softmax(0), 1, generator=generator)])
        )
        if ids[-1] in stops:
            ids.pop()
            break
    shown = ids[start:] if chat else ids
    print(codec.decode(shown, skip_special_tokens=True) if codec else bytes(shown).decode(errors="replace"))


def load_template(task: Any, name: str | None) -> Any:
    """The tokenizer with its chat template. None for a model of bytes, which needs no transformers."""
    if not name and not isinstance(task, GPTTask):
        task.fetch_if_missing()
        return task.probed_template  # the one that the run was trained on
    if not (name := name or task.tokenizer):
        return None
    tokenizer = need("transformers", "generate").AutoTokenizer.from_pretrained(name)
    from multinode.tasks.hf.template import Template

    return Template(tokenizer, [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
