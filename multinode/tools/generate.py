"""multinode generate: sample text from a language model's checkpoint, in one process."""

from pathlib import Path
from typing import Any

import torch

from multinode.checkpoint import load
from multinode.errors import InputError, need
from multinode.tasks.gpt import GPTTask
from multinode.tasks.text import TextTask
from multinode.tools.stored import open_stored, rebuild, stored_task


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
    codec = load_tokenizer(task, tokenizer)
    if not codec and stored["vocab_size"] != 256:
        raise InputError("this run's token files do not name their tokenizer: pass --tokenizer")
    if chat and not (codec and codec.chat_template):
        raise InputError("--chat needs a tokenizer with a chat template")
    if chat:
        prompt = codec.apply_chat_template(
            [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
        )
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
        if codec and ids[-1] == codec.eos_token_id:
            break
    shown = ids[start:] if chat else ids
    print(codec.decode(shown, skip_special_tokens=True) if codec else bytes(shown).decode(errors="replace"))


def load_tokenizer(task: Any, name: str | None) -> Any:
    """None for a model of bytes, which needs no transformers."""
    if not name and not isinstance(task, GPTTask):
        task.fetch_if_missing()
        return task.tokenizer()  # with the chat template that the run was trained on
    name = name or task.tokenizer
    return need("transformers", "generate").AutoTokenizer.from_pretrained(name) if name else None
