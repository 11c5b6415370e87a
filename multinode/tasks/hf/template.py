"""Write a chat with a model's chat template, and find the answers in that text.

A template is a program, so we learn how it behaves by rendering chats that we make up.
"""

import functools
import json
import re
from collections.abc import Iterator
from datetime import datetime
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from multinode.formats import tokenizing
from multinode.formats.rows import Refused
from multinode.tasks.hf.chat import REASONING, Chat, Message, with_function

Span = tuple[int, int]  # a start and an end, in characters
# This template is for a model that has none. It is exported with the tokenizer.
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
QUESTION = {"role": "user", "content": "zqQuestion"}
ANSWER = {"role": "assistant", "content": "zqAnswer"}
FUNCTION = {"name": "zqName", "arguments": {"zqKey": "zqValue"}}
CALLS = [{"type": "function", "id": "zq1234567", "function": FUNCTION}]
CALL = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT = {"role": "tool", "content": "zqResult", "name": "zqName", "tool_call_id": "zq1234567"}
# Some templates write today's date, which would give the same file other tokens tomorrow. They get the date
# that Llama 3's templates fall back on.
DATE = datetime(2024, 7, 26)


class Ending(NamedTuple):
    token: str  # the token that ends an answer
    missing: str = ""  # what the template leaves out after a chat's last answer, up to that token


class Template:
    def __init__(self, tokenizer: Any, stop_ids: list[int]) -> None:
        """`stop_ids` are the tokens at which the model is known to stop."""
        self.tokenizer, self.special = tokenizer, tokenizer.special_tokens_map
        self.stops = [token for token in tokenizer.convert_ids_to_tokens(stop_ids) if token]
        added = sorted(filter(str.strip, {*tokenizer.get_added_vocab(), *self.stops}), key=len, reverse=True)
        self.added = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self.checked: set[int] = set()  # hashes of the chat structures of which the template drops nothing

        self.arguments_as_text = False
        called = self.attempt([QUESTION, CALL])
        self.arguments_as_text = not called or str(FUNCTION["arguments"]) in called
        asked, alone = self.attempt([QUESTION], ask=True), self.attempt([QUESTION])
        self.prompt_length = len(asked) - len(commonprefix([asked, alone]))
        # A template that ignores add_generation_prompt writes the assistant's name only with an answer.
        answered = self.attempt([QUESTION, ANSWER]).partition(ANSWER["content"])[0]
        self.header = answered[len(asked) :] if asked == alone and answered.startswith(asked) else ""
        self.header = self.header.rstrip(" ")  # a space belongs to the answer's first token
        self.answer_ending = self.find_answer_ending()
        self.call_ending = self.find_call_ending()
        # Most templates write an answer alike in every turn. Then the chat need not be rendered for each.
        one, two = self.attempt([QUESTION, ANSWER]), self.attempt([QUESTION, ANSWER] * 2)
        self.keeps_answers = two.startswith(one) and not self.answer_ending.missing

    def render(self, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
        return self.render_with_spans(messages, tools, ask, spans=False)[0]

    def render_with_spans(
        self, messages: list[Message], tools: Any, ask: bool, spans: bool
    ) -> tuple[str, list[Span]]:
        """Render as apply_chat_template() does, and also return where the {% generation %} blocks are."""
        source = with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
        spans = spans and bool(re.search(r"\{%-?\s*generation\s*-?%\}", source))
        options = {"add_generation_prompt": ask, "return_assistant_tokens_mask": spans} | self.special
        chats: Any = [list(map(with_text_arguments, messages)) if self.arguments_as_text else messages]
        try:
            rendered: Any = render_jinja_template(chats, tools, chat_template=source, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise Refused(f"the model's chat template refuses this row: {error}") from None
        return rendered[0][0], rendered[1][0] if spans else []

    def attempt(self, messages: list[Message], ask: bool = False) -> str:
        try:
            return self.render(messages, ask=ask) if self.tokenizer.chat_template else ""
        except Refused:
            return ""

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        """The text after which the model answers."""
        return self.render(messages, tools, ask=True) + self.header

    def after(self, word: str, answer: Message, following: Message) -> tuple[str, str]:
        """The text after `word` in an answer: when the chat ends there, and when a message follows."""
        last = self.attempt([QUESTION, answer]).partition(word)[2]
        more = self.attempt([QUESTION, answer, following]).partition(word)[2]
        return last, more.partition(following["content"])[0]

    def find_answer_ending(self) -> Ending:
        last, more = self.after(ANSWER["content"], ANSWER, QUESTION)
        if tokens := self.added.findall(commonprefix([last, more])) or self.added.findall(last):
            return Ending(next((token for token in tokens if token in self.stops), tokens[-1]))
        return self.next_marker(last, more) or Ending(end := self.tokenizer.eos_token or "", end)

    def find_call_ending(self) -> Ending:
        last, more = self.after("zqValue", CALL, RESULT)
        if not last or self.answer_ending.token in last:
            return self.answer_ending
        if self.answer_ending.missing:
            return self.next_marker(last, more) or self.answer_ending
        return Ending(tokens[-1]) if (tokens := self.added.findall(last)) else self.answer_ending

    def next_marker(self, last: str, more: str) -> Ending | None:
        """In some templates nothing ends a turn but the marker of the next role."""
        found = self.added.search(more, len(last)) if more.startswith(last) else None
        return found and Ending(found[0], more[len(last) : found.end()])

    def ending(self, message: Message) -> Ending:
        return self.call_ending if "tool_calls" in message else self.answer_ending

    def stop_ids(self) -> list[int]:
        """The ids of all tokens that end an answer or a text."""
        tokens = filter(None, [self.answer_ending.token, self.call_ending.token, *self.stops])
        return list(dict.fromkeys(self.tokenizer.convert_tokens_to_ids(list(tokens))))

    def is_simple(self) -> bool:
        """Whether in every turn the trained text is exactly what the answer adds to the prompt."""
        prompt, one = self.attempt([QUESTION], ask=True), self.attempt([QUESTION, ANSWER])
        expected = [(one, [(len(prompt), len(one))])]
        return self.keeps_answers and self.samples(Chat([QUESTION, ANSWER], [1])) == expected

    def without_own_ends(self, chat: Chat) -> Chat:
        """Strip the special tokens that the template will add, since some files have them already."""
        messages = list(chat.messages)
        for number, message in enumerate(messages):
            text = tokenizing.without_ends(message["content"], self.special.get("bos_token"), None)
            if message["role"] == "assistant":
                for end in (self.special.get("eos_token"), self.answer_ending.token):
                    text = tokenizing.without_ends(text, None, end)
            messages[number] = message | {"content": text}
        return chat._replace(messages=messages)

    def samples(self, chat: Chat) -> list[tuple[str, list[Span]]]:
        """The chat as texts, each with the spans of its answers. Most chats make one text.

        A template may write an answer differently once the chat has gone on, for instance without its
        reasoning. That answer is trained in another sample, which ends with it.
        """
        self.refuse_what_is_dropped(chat)
        text, spans = self.sample(chat.messages, chat.answers, chat.tools)
        samples = [(text, list(spans.values()))] if spans else []
        for number in (number for number in chat.answers if number not in spans):
            samples.append(self.sample_of_last(chat.messages[: number + 1], chat.tools))
        return samples

    def sample_of_last(self, messages: list[Message], tools: Any) -> tuple[str, list[Span]]:
        last = len(messages) - 1
        text, own = self.sample(messages, [last], tools)
        if not own:
            # gpt-oss keeps a tool call's reasoning in the prompt, but drops it once there is a final answer.
            bare_text, own = self.sample([*map(bare_call, messages[:last]), messages[last]], [last], tools)
            if not own or bare_text != text:
                raise Refused("the model's chat template rewrites an answer, so its tokens cannot be found")
        return text, [own[last]]

    def sample(self, messages: list[Message], answers: list[int], tools: Any) -> tuple[str, dict[int, Span]]:
        """The rendered text, and the span of each answer that appears in it whole."""
        text, marked = self.render_with_spans(messages, tools, ask=False, spans=True)
        if answers[-1] == len(messages) - 1:
            text += self.ending(messages[-1]).missing
        if not all(holds(text, message) for message in messages if message["role"] == "user"):
            raise Refused("the model's chat template drops a part of a user's message")
        said = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        blocks = dict(zip(said, marked, strict=True)) if len(marked) == len(said) else {}
        spans = {}
        for number in answers:
            span = self.in_block(text, blocks[number], messages[number]) if blocks else None
            span = span or self.find(text, messages, number, tools)
            if span and holds(text[span[0] : span[1]], messages[number]):
                spans[number] = span
        return text, spans

    def in_block(self, text: str, block: Span, message: Message) -> Span | None:
        """A {% generation %} block's span, extended to the answer's closing token if that follows it."""
        token = self.ending(message).token
        if token in text[block[0] : block[1]]:
            return block
        end = text.find(token, block[1])
        return (block[0], end + len(token)) if end >= 0 and not text[block[1] : end].strip() else None

    def find(self, text: str, messages: list[Message], number: int, tools: Any) -> Span | None:
        """Where an answer is in the text of all these messages, if it is there as the model would say it."""
        prompt, (token, missing) = self.prompt(messages[:number], tools), self.ending(messages[number])
        if self.keeps_answers and text.startswith(prompt) and "tool_calls" not in messages[number]:
            span = len(prompt), text.find(token, len(prompt)) + len(token)
            if span[1] > span[0] and token not in str(messages[number]):
                return span
        own = text if number == len(messages) - 1 else self.render(messages[: number + 1], tools) + missing
        start, own_start = self.end_of_prompt(prompt, text), self.end_of_prompt(prompt, own)
        if start is None or own_start is None or (own_end := own.rfind(token, own_start)) < 0:
            return None
        answer = own[own_start : own_end + len(token)]
        if text.startswith(answer, start):
            return start, start + len(answer)
        # As a chat's last message, the answer may have an extra start, such as an empty reasoning block.
        end = text.find(token, start) + len(token)
        return (start, end) if end > start and answer.endswith(text[start:end]) else None

    def end_of_prompt(self, prompt: str, text: str) -> int | None:
        if text.startswith(prompt):
            return len(prompt)
        # The prompt may open a block for reasoning that the text does not have.
        common = commonprefix([prompt, text])
        ends = [found.end() for found in self.added.finditer(common)]
        end = max([common.rfind("\n") + 1, *ends])
        return end if end > len(prompt) - self.prompt_length else None

    def refuse_what_is_dropped(self, chat: Chat) -> None:
        """Refuse a chat if the template drops a part. Each part is replaced by a unique word to look for."""
        shape = [(m["role"], bool(m["content"]), len(m.get("tool_calls", ())), *m) for m in chat.messages]
        if (key := hash((*shape, *chat.answers, bool(chat.tools)))) in self.checked:
            return
        messages, parts = zip(*map(labelled, chat.messages, range(len(shape))), strict=True)
        tools = chat.tools and [with_function(tool, name="zqTool") for tool in chat.tools]
        whole = self.render(list(messages), tools)
        missing = ["the tools"] if tools and "zqTool" not in whole else []
        for number, words in enumerate(parts):
            if absent := [word for word in words if word not in whole]:
                if number in chat.answers:
                    own = self.render(list(messages[: number + 1]), tools)
                    missing += [words[word] for word in absent if word not in own]
                elif messages[number]["role"] != "assistant":  # earlier reasoning is dropped on purpose
                    missing += [words[word] for word in absent]
                else:
                    missing += [words[word] for word in absent if "reasoning" not in words[word]]
        if missing:
            raise Refused(
                f"the model's chat template drops {' and '.join(dict.fromkeys(missing))}. Use a model whose "
                "template does not, or give a copy of this one another chat_template.jinja"
            )
        self.checked.add(key)


@functools.cache
def with_fixed_date(source: str) -> str:
    """The template with each strftime_now("%Y") replaced by its result, such as "2024"."""
    return re.sub(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""", lambda call: DATE.strftime(call[1]), source)


def bare_call(message: Message) -> Message:
    """The message without its text and its reasoning if it has tool calls, and otherwise unchanged."""
    if "tool_calls" not in message:
        return message
    return {key: value for key, value in message.items() if key not in REASONING} | {"content": ""}


def labelled(message: Message, number: int) -> tuple[Message, dict[str, str]]:
    """A message with a unique word for each of its parts, and what each word stands for."""
    copy, words = dict(message), {}
    if message["content"]:
        copy["content"] = f"zq{number}Text"
        words[copy["content"]] = f'a message of the role "{message["role"]}"'
    for key in (key for key in REASONING if message.get(key)):
        copy[key] = f"zq{number}Reasoning"
        words[copy[key]] = f'the reasoning in "{key}"'
    if "tool_calls" in message:
        copy["tool_calls"] = []
        for index, call in enumerate(message["tool_calls"]):
            name, value = f"zq{number}Call{index}x", f"zq{number}Value{index}x"
            copy["tool_calls"].append(with_function(call, name=name, arguments={"key": value}))
            words |= dict.fromkeys([name, value], "a tool call")
    return copy, words


def holds(text: str, message: Message) -> bool:
    """Whether a text has all that the message says. A template may change white space, or write JSON."""
    return all(
        part in text or squeezed(part) in squeezed(text) or json.dumps(part, ensure_ascii=False)[1:-1] in text
        for part in said_in(message)
    )


def said_in(message: Message) -> Iterator[str]:
    yield from (part.strip() for part in re.split("</?think>", message["content"]))
    yield from (str(message[key]).strip() for key in REASONING if key in message)
    yield from (call.get("function", call)["name"] for call in message.get("tool_calls", ()))


def squeezed(text: str) -> str:
    return "".join(text.split())


def with_text_arguments(message: Message) -> Message:
    """Turn the calls' arguments into JSON text, for a template that prints them as they are."""
    if "tool_calls" not in message:
        return message
    calls = [
        with_function(call, arguments=json.dumps(call.get("function", call)["arguments"], ensure_ascii=False))
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
