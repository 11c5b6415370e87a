"""Turn a row of any of the usual layouts into a chat, as transformers' templates take it."""

import json
import re
from typing import Any, NamedTuple

from multinode.formats.rows import Columns, Names, Unusable, whole_characters

Message = dict[str, Any]

CHATS = ("messages", "conversations", "conversation")
QUESTIONS, DETAILS, ANSWERS = (
    ("prompt", "instruction"),
    ("input", "context"),
    ("completion", "output", "response"),
)
SYSTEMS = ("system", "system_prompt")
COLUMNS = (*CHATS, *QUESTIONS, *DETAILS, *ANSWERS, *SYSTEMS, "history", "tools")
REASONING = ("reasoning_content", "thinking", "reasoning")
ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant")
GREETING = "Answers that open a chat, which are only context"
# The first role of messages that are written as text, as they must be in a CSV file.
FIRST_ROLE = re.compile(r"""\s*\[\s*\{.*?["'](?:role|from)["']\s*:\s*["'](\w+)""", re.DOTALL)
OPENING_ROLES = {"prompt": ("system", "developer", "user"), "completion": ("assistant",)}


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages to train on
    tools: list[dict[str, Any]] | None = None


def filled(columns: Columns) -> set[str]:
    return {name for name, value in columns.items() if value not in (None, "", [])}


def first_of(names: Names, has: set[str]) -> str | None:
    return next((name for name in names if name in has), None)


def is_chat(has: set[str]) -> bool:
    """Whether these columns are enough to make a chat."""
    return bool(first_of(CHATS, has) or (first_of((*QUESTIONS, "input"), has) and first_of(ANSWERS, has)))


def of_row(columns: Columns, column: str | None) -> tuple[Chat, Names, list[str]]:
    """The chat, the columns that it came from, and notes for the plan. `column` may name its messages."""
    has, notes = filled(columns), []
    prompt: list[Message] = []
    if column := column or first_of(CHATS, has):
        rest, used = messages(columns[column], column), [column]
    else:
        prompt, rest, used = question_and_answer(columns, has)
        for key in (key for key in used if is_messages_as_text(columns[key], key)):
            notes.append(f'Rows whose "{key}" is a chat written as JSON')
    if "history" in has:
        prompt, used = history(columns["history"]) + prompt, [*used, "history"]
    if name := first_of(SYSTEMS, has):
        system, first = {"role": "system", "content": text_in(columns[name], name)}, (prompt + rest)[0]
        if first["role"] == "system" and first["content"].strip() != system["content"].strip():
            raise Unusable(f'"{name}" and the first message are two different system prompts')
        prompt, used = prompt if first["role"] == "system" else [system, *prompt], [*used, name]
    tools = None
    if "tools" in has:
        tools, used = objects(columns["tools"], "tools") or None, [*used, "tools"]

    chat, answers = prompt + rest, []
    for number, message in enumerate(chat):
        weight = message.pop("weight", 1)
        if message["role"] != "assistant" or number < len(prompt):
            continue
        if weight not in (0, 1):
            raise Unusable('an answer has a "weight" other than 0 or 1')
        if not weight:
            notes.append('Answers with a "weight" of 0, which are only context')
        elif not number:
            notes.append(GREETING)
        elif message["content"].strip() or "tool_calls" in message:
            answers.append(number)
        else:
            raise Unusable("an answer is empty")
    if not answers:
        raise Unusable('there is no answer to train on, which is a message with the role "assistant"')
    if "history" in used or "context" in used:
        notes.append('Rows whose "history" or "context" is part of the prompt')
    if name and used[0] != "instruction":
        notes.append(f'Rows with the system prompt in "{name}"')
    if any("tool_calls" in message for message in chat):
        notes.append("Rows with tool calls")
    return Chat(chat, answers, tools), tuple(used), notes


def question_and_answer(columns: Columns, has: set[str]) -> tuple[list[Message], list[Message], list[str]]:
    question, answer = first_of(QUESTIONS, has), first_of(ANSWERS, has)
    if not answer:
        empty = first_of(ANSWERS, set(columns))
        raise Unusable(f'"{empty}" is empty' if empty else f"there is no answer in {' or '.join(ANSWERS)}")
    if question and (isinstance(columns[question], list) or is_messages_as_text(columns[question], question)):
        prompt, used = messages(columns[question], question), [question]
    elif used := [name for name in (question, *DETAILS) if name and name in has]:
        prompt = [{"role": "user", "content": "\n\n".join(text_in(columns[name], name) for name in used)}]
    else:
        raise Unusable("the question is empty")
    if isinstance(columns[answer], list) or is_messages_as_text(columns[answer], answer):
        return prompt, messages(columns[answer], answer), [*used, answer]
    return prompt, [{"role": "assistant", "content": text_in(columns[answer], answer)}], [*used, answer]


def is_messages_as_text(value: Any, name: str) -> bool:
    """Whether a string holds messages as JSON. An answer that lists people with their roles does not."""
    if not (name in OPENING_ROLES and isinstance(value, str) and (found := FIRST_ROLE.match(value))):
        return False
    role = found[1].lower()
    return ROLES.get(role, role) in OPENING_ROLES[name] and bool(re.search("content|value|tool_calls", value))


def history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer."""
    turns = from_json(value, "history")
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        return messages(turns, "history")
    return [
        {"role": role, "content": text_in(text, "history")}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def messages(value: Any, column: str) -> list[Message]:
    if not (found := [message(item, column) for item in objects(value, column)]):
        raise Unusable(f'"{column}" has no messages')
    return found


def message(item: dict[str, Any], column: str) -> Message:
    found = {key: value for key, value in item.items() if value is not None and value != []}
    role, content = found.pop("role", found.pop("from", None)), found.pop("content", found.pop("value", None))
    role = role.strip().lower() if isinstance(role, str) else None
    if role == "function_call":  # ShareGPT's form of a tool call
        found["tool_calls"], content = (
            [{"type": "function", "function": f} for f in objects(content, role)],
            "",
        )
    elif call := found.pop("function_call", None):  # OpenAI's older form of a tool call
        found["tool_calls"] = [{"type": "function", "function": call}]
    if calls := objects(found.pop("tool_calls", []), "tool_calls"):
        found["tool_calls"], content = [tool_call(call) for call in calls], content or ""
    if not role or content is None:
        raise Unusable(f'expected "{column}" such as [{{"role": "user", "content": "some text"}}, ...]')
    role = ROLES.get(role, role)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "".join(text_in(part["text"], column) for part in content)
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": role, "content": text_in(content, column)} | found


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """The call with its arguments parsed, since OpenAI's files hold them as JSON text."""
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unusable("a tool call has no name")
    arguments = from_json(function.get("arguments") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise Unusable('the "arguments" of a tool call are no object')
    return with_function(call, arguments=arguments)


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of a call or a tool with changed values, which may be nested under the key "function"."""
    function = call.get("function")
    return call | ({"function": function | changes} if isinstance(function, dict) else changes)


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    found = from_json(value, name)
    found = [found] if isinstance(found, dict) else found
    if not (isinstance(found, list) and all(isinstance(item, dict) for item in found)):
        raise Unusable(f'expected "{name}" to be a list of objects')
    return found


def from_json(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unusable(f'"{name}" has text that is not JSON') from None


def text_in(value: Any, name: str) -> str:
    if isinstance(value, str):
        return whole_characters(value, name)
    if isinstance(value, int | float) and value == value:  # pandas writes NaN for an empty cell
        return json.dumps(value)
    raise Unusable(f'"{name}" holds something other than text or a number')


def without_nulls(value: Any) -> Any:
    """Drop nulls, since Parquet and Arrow give each object the keys of all others, filled with nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
