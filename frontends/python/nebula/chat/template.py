"""Puts conversations through a model's chat template, in the form that this template reads.

Templates agree on `role` and `content`, and on little else. What one expects is found by giving it
made-up conversations, so nothing here knows any family by name.
"""

import json
import re
import string
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, auto
from functools import cached_property
from itertools import product
from typing import Any

from nebula.chat.conversation import (
    ASSISTANT,
    DEVELOPER,
    SYSTEM,
    TOOL,
    USER,
    Call,
    ChatError,
    Conversation,
    Message,
)
from nebula.data.records import SURROGATE, quote

# Today's date would give other tokens each day. Llama 3's templates fall back on this one.
_DATE = datetime(2024, 7, 26)
_DATE_FIELDS = {
    code: _DATE.strftime(code) for code in map("%".__add__, [*string.ascii_letters, "-d", "-m"])
}
# transformers passes only plain data to a template, so the clock is replaced in its source.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in date_fields.items() if code in format %}"
    "{% set date.text = date.text.replace(code, value) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_MASK_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_ID_LENGTH = 9  # Mistral's templates take no other


def marker(name: str) -> str:
    """A number that no template changes and no text holds, to see where a template puts a part."""
    return f"73190{zlib.crc32(name.encode()):010}48265"


def made_up_tool(name: str) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A key"}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": name, "description": "A tool", "parameters": parameters}
    return {"type": "function", "function": function}


def thinking_mode(conversation: Conversation) -> bool | None:
    """None leaves it to the template."""
    options = conversation.options
    return next((bool(options[name]) for name in _THINKING_SWITCHES if name in options), None)


def with_thinking(conversation: Conversation, on: bool) -> Conversation:
    """Chooses the mode of a model that has two, unless the row has chosen."""
    if thinking_mode(conversation) is not None:
        return conversation
    switches = dict.fromkeys(_THINKING_SWITCHES, on)
    return replace(conversation, options={**conversation.options, **switches})


class Reasoning(Enum):
    """Where a template takes a reply's reasoning."""

    FIELD = auto()
    FIELD_IF_THINKING = auto()  # only in a mode that is off by default
    BESIDE_CALLS = auto()  # in a field, which the template writes only for a reply with calls
    CONTENT = auto()  # as a <think> block
    STRIPPED = auto()  # the model writes a <think> block, but the template removes every one
    NOWHERE = auto()


@dataclass(frozen=True)
class _CallStyle:
    own_ids: bool = False
    arguments_as_text: bool = False
    null_content: bool = False


@dataclass(frozen=True)
class Rendered:
    text: str
    mask: tuple[range, ...]  # what the template's {% generation %} blocks wrote


class Template:
    """A tokenizer may have one template for conversations with tools, and one for the others."""

    def __init__(self, tokenizer: Any, *, with_tools: bool) -> None:
        if not tokenizer.chat_template:
            raise ChatError(
                "needs a chat template, and the model has none; use its instruction-tuned "
                "version, or give the data as prompt and completion"
            )
        tools = (made_up_tool(marker("tool")),) if with_tools else ()
        try:
            self._source: str = tokenizer.get_chat_template(tools=list(tools) or None)
        except ValueError as failure:
            raise ChatError(f"has no chat template to go through: {failure}") from None
        self._has_mask = bool(_MASK_TAG.search(self._source))
        self._variables = {**tokenizer.special_tokens_map, "date_fields": _DATE_FIELDS}
        self.question = Conversation((Message(USER, marker("question")),), tools)

    def prompt(self, history: Conversation) -> str:
        """What the model is given when it is to reply."""
        return self._render(history, self._call_style, self.reasoning, prompt=True).text

    def render(self, conversation: Conversation) -> Rendered:
        return self._render(conversation, self._call_style, self.reasoning)

    @cached_property
    def reasoning(self) -> Reasoning:
        thought = marker("thought")
        reply = Message(ASSISTANT, marker("reply"), thought)
        calling = Message(ASSISTANT, reasoning=thought, calls=(Call(marker("tool"), {}),))

        def shows(question: Conversation, message: Message, place: Reasoning) -> bool:
            return thought in self._attempt(question.then(message), self._call_style, place)

        thinking = with_thinking(self.question, True)
        for question, message, place in (
            (self.question, reply, Reasoning.FIELD),
            (thinking, reply, Reasoning.FIELD_IF_THINKING),
            (thinking, calling, Reasoning.BESIDE_CALLS),
        ):
            if shows(question, message, place):
                return place
        if "think>" not in self._source:
            return Reasoning.NOWHERE
        is_kept = shows(self.question, reply, Reasoning.CONTENT)
        return Reasoning.CONTENT if is_kept else Reasoning.STRIPPED

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The first that makes the template write a call's arguments, and not as Python would."""
        arguments = {"key": marker("argument")}
        probe = self.question.then(
            Message(ASSISTANT, calls=(Call(marker("tool"), arguments),)),
            Message(TOOL, marker("result"), extra={"name": marker("tool")}),
        )
        for choices in product((False, True), repeat=3):
            text = self._attempt(probe, _CallStyle(*choices), Reasoning.NOWHERE)
            if arguments["key"] in text and repr(arguments) not in text:
                return _CallStyle(*choices)
        return _CallStyle()

    def _attempt(self, probe: Conversation, style: _CallStyle, reasoning: Reasoning) -> str:
        try:
            return self._render(probe, style, reasoning).text
        except ChatError:
            return ""

    def _render(
        self, chat: Conversation, style: _CallStyle, reasoning: Reasoning, *, prompt: bool = False
    ) -> Rendered:
        # Not `apply_chat_template`: that gives the mask only by token, and drops a null content.
        from transformers.utils.chat_template_utils import render_jinja_template

        source = _numbered(chat.messages) if style.own_ids else chat.messages
        messages = [self._message(message, style, reasoning) for message in source]
        masked = self._has_mask and not prompt
        try:
            (text,), masks = render_jinja_template(
                conversations=[messages],
                chat_template=_FIXED_CLOCK + self._source,
                add_generation_prompt=prompt,
                return_assistant_tokens_mask=masked,
                **{**self._variables, "tools": list(chat.tools) or None, **chat.options},
            )
        except Exception as failure:  # a template is a program, and can fail in any way
            cause = " ".join(str(failure).split()) or type(failure).__name__
            raise ChatError(f"is refused by the model's chat template: {cause}") from None
        if SURROGATE.search(text):
            raise ChatError("holds half of a Unicode surrogate pair; remove that \\u escape")
        return Rendered(text, tuple(range(*span) for span in masks[0]) if masked else ())

    def _message(self, message: Message, style: _CallStyle, place: Reasoning) -> dict[str, Any]:
        fields = {"role": self._role(message.role), **self._words(message, place), **message.extra}
        if message.calls:
            fields["tool_calls"] = [_call(call, style) for call in message.calls]
            if style.null_content:
                fields["content"] = fields["content"] or None
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        return fields

    def _role(self, role: str) -> str:
        if role in (SYSTEM, USER, ASSISTANT, TOOL):
            return role
        if f"'{role}'" in self._source or f'"{role}"' in self._source:
            return role
        if role == DEVELOPER:
            return SYSTEM
        raise ChatError(
            f"has the role {quote(role)}, which the model's chat template does not know; "
            'use "system", "user", "assistant" or "tool"'
        )

    def _words(self, message: Message, place: Reasoning) -> dict[str, Any]:
        """The content and the reasoning."""
        content, reasoning = message.content, message.reasoning
        if place is Reasoning.NOWHERE:
            return {"content": message.verbatim or content}
        if place is Reasoning.CONTENT:
            block = f"<think>\n{reasoning.strip()}\n</think>\n\n" if reasoning else ""
            return {"content": message.verbatim or block + content}
        # Templates take all that stands before this tag for reasoning, unless the field is given.
        quotes_tag = message.role == ASSISTANT and "</think>" in content
        quotes_tag = quotes_tag and "</think>" in self._source
        if place is Reasoning.STRIPPED:
            if quotes_tag:
                raise ChatError(
                    "has a reply with </think> in its text, and the model's chat template would "
                    "cut off all before that; remove the tag"
                )
            return {"content": content}
        names = ("reasoning_content", "thinking", "reasoning") if reasoning or quotes_tag else ()
        return {"content": content, **dict.fromkeys(names, reasoning)}


def _call(call: Call, style: _CallStyle) -> dict[str, Any]:
    arguments: Mapping[str, Any] | str = call.arguments
    if style.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    function = {"name": call.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def _numbered(messages: tuple[Message, ...]) -> Iterator[Message]:
    """Gives each call an id of the right length, if it has none, and its result the same."""
    count = 0
    unanswered: list[tuple[str | None, str]] = []
    for message in messages:
        if message.calls:
            unanswered, calls = [], []
            for call in message.calls:
                count += 1
                new = call.id if call.id and len(call.id) == _ID_LENGTH else f"call{count:05}"
                unanswered.append((call.id, new))
                calls.append(replace(call, id=new))
            message = replace(message, calls=tuple(calls))
        elif message.role == TOOL and unanswered:
            named = [ids for ids in unanswered if ids[0] and ids[0] == message.call_id]
            ids = (named or unanswered)[0]
            unanswered.remove(ids)
            message = replace(message, call_id=ids[1])
        yield message
