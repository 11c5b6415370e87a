"""Chats, and small models with chat templates of our own that have the habits of the real ones."""

import json

import tokenizers
import torch
import transformers

SPECIAL = ["<s>", "</s>", "<start>", "<end>", "<call>", "<user>", "<bot>", "<result>", "<done>"]
CALLS = (
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
TOOLS = "{% if tools %}<start>tools\n{{ tools | tojson }}<end>\n{% endif %}"
ASK = "{% if add_generation_prompt %}<start>assistant\n{% endif %}"


def each(body, before=TOOLS, after=ASK):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


SAID = "{{ m.content }}" + CALLS
THINKS = "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
MARKER = "{{ {'assistant': '<bot>', 'tool': '<result>'}.get(m.role, '<user>') }}"
TEMPLATES = {
    "chatml": each("<start>{{ m.role }}\n" + SAID + "<end>{{ '\\n' }}"),
    "no tools": each("<start>{{ m.role }}\n{{ m.content }}<end>{{ '\\n' }}", before=""),
    "no system": each("{% if m.role != 'system' %}<start>{{ m.role }}\n" + SAID + "<end>{% endif %}"),
    "no prompt": each("<start>{{ m.role }}\n" + SAID + "<end>", after=""),
    "eos at the end": each(
        "<start>{{ m.role }}\n" + SAID + "<end>",
        after=ASK + "{{ '' if add_generation_prompt else eos_token }}",
    ),
    "text arguments": each("<start>{{ m.role }}\n" + SAID.replace(" | tojson", "") + "<end>"),
    "last turn thinks": each("<start>{{ m.role }}\n" + THINKS + SAID + "<end>{{ '\\n' }}"),
    "prompt thinks": each(
        "<start>{{ m.role }}\n" + THINKS + SAID + "<end>", after=ASK.replace("\n", "\n<think>")
    ),
    "next role ends": each(MARKER + SAID, after="{% if add_generation_prompt %}<bot>{% endif %}"),
    "three endings": each(
        "<start>{{ m.role }}\n" + SAID + "{{ '<call>' if m.tool_calls else "
        "'<done>' if loop.last and m.role == 'assistant' else '<end>' }}"
    ),
    "calls think until the answer": each(
        "<start>{{ m.role }}\n"
        "{% set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
        " | rejectattr('tool_calls') | list %}"
        "{{ '' if m.tool_calls and answered else m.thinking ~ m.content }}" + CALLS + "<end>"
    ),
    "dated": each("<start>{{ m.role }}\n" + SAID + "<end>", before="{{ strftime_now('%d %b %Y') }}"),
    "no special tokens": each(
        "{{ '\\n' }}{{ m.role }}:" + SAID,
        "{{ tools or '' }}",
        "{{ '\\nassistant:' if add_generation_prompt }}",
    ),
    "marks answers": each(
        "{% if m.role == 'assistant' %}<start>assistant\n{% generation %}Well, "
        + SAID
        + "{% endgeneration %}"
        "{% else %}<start>{{ m.role }}\n{{ m.content }}{% endif %}<end>",
        after=ASK.replace("\n", "\nWell, "),
    ),
}


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_tokenizer(folder, template=TEMPLATES["chatml"]):
    """One token for each byte. It puts <s> before a text, and its eos is </s>."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bpe = tokenizers.ByteLevelBPETokenizer({byte: n for n, byte in enumerate([*SPECIAL, *alphabet])}, [])
    bpe.add_special_tokens(SPECIAL)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def random_model(family="llama", **more):
    sizes = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | ids | more)
    )


def save_model(folder, template=TEMPLATES["chatml"], model=None):
    save_tokenizer(folder, template)
    (model or random_model()).save_pretrained(folder)
    return folder
