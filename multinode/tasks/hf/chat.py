"""Turn a row of instructions into tokens, by the model's chat template, and find the answers among them."""

import json
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from multinode.formats.rows import Row

Message = dict[str, Any]
# For a model that has none. It is exported with the tokenizer.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
COLUMNS = {"messages", "conversations", "prompt", "instruction"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def conversation(row: Row, column: str, prefer_chat: bool) -> tuple[list[Message], int] | None:
    """The row's messages, and how many of the first are only a prompt. None for a row of plain text."""
    has = {name for name, value in row.columns.items() if value is not None}
    if isinstance(row.columns.get(column), list):
        return messages(row, column), 0
    if column != "text" or ("text" in has and not prefer_chat):
        return None
    if found := has & {"messages", "conversations"}:
        return messages(row, max(found)), 0
    if "prompt" in has and ("completion" in has or "text" not in has):
        prompt = messages(row, "prompt", "user")
        return prompt + messages(row, "completion", "assistant"), len(prompt)
    if "instruction" in has and ("output" in has or "text" not in has):
        question = [row.text("instruction"), row.text("input") if "input" in has else ""]
        system = messages(row, "system", "system") if row.columns.get("system") else []
        user = {"role": "user", "content": "\n\n".join(filter(None, question))}
        return [*system, user, *messages(row, "output", "assistant")], 0
    return None


def messages(row: Row, column: str, role: str | None = None) -> list[Message]:
    """A list of messages, or with a role also one text."""
    value: Any = row.columns.get(column)
    if role and not isinstance(value, list):
        return [{"role": role, "content": row.text(column)}]
    try:
        found = [dict(message) for message in (json.loads(value) if isinstance(value, str) else value)]
        for message in found:
            if "from" in message:
                message.update(
                    role=SHAREGPT_ROLES.get(message["from"], message["from"]), content=message["value"]
                )
            if isinstance(message["content"], list):
                message["content"] = "".join(part["text"] for part in message["content"])
            if message["content"] is None and message.get("tool_calls"):
                message["content"] = ""
            (message["role"] + message["content"]).encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        found = []
    if not found:
        raise row.error(f'expected "{column}" such as [{{"role": "user", "content": "some text"}}, ...]')
    return [{key: item for key, item in message.items() if item is not None} for message in found]


def encode(tokenizer: Any, row: Row, chat: list[Message], prompt: int) -> tuple[list[int], list[bool]]:
    """The tokens, and for each whether it is part of an answer, whose closing token is too."""

    def render(part: list[Message], ask: bool = False) -> str:
        options = {"tokenize": False, "add_generation_prompt": ask, "tools": row.columns.get("tools") or None}
        try:
            return str(tokenizer.apply_chat_template(part, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise row.error(f"the model's chat template refuses this row: {error}") from None

    answers = [n for n, message in enumerate(chat) if message["role"] == "assistant" and n >= max(prompt, 1)]
    if not answers:
        roles = ", ".join(message["role"] for message in chat)
        raise row.error(f'there is no answer to train on: the roles are {roles}, and one must be "assistant"')
    text, spans = render(chat), []
    for number in answers:
        before, through = render(chat[:number], ask=True), render(chat[: number + 1])
        start, end = len(before), len(through)
        if not (
            text.startswith(before) and text.startswith(through)
        ):  # it writes the last turn in its own way
            start = text.find(content := chat[number]["content"].strip(), len(commonprefix([text, before])))
            if start < 0:
                raise row.error("the model's chat template rewrites an answer, so its tokens cannot be found")
            end = start + len(content)
            end += next(
                (len(token) for token in tokenizer.get_added_vocab() if text.startswith(token, end)), 0
            )
        spans.append((start, end))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    trained = [any(a < last and first < b for a, b in spans) for first, last in encoded["offset_mapping"]]
    return encoded["input_ids"], trained
