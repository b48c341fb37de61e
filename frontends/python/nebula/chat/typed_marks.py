"""Keeps a template's marks from acting as such where a message merely quotes them.

A user's `<|im_start|>` would forge a turn, and `<|im_end|>` inside a reply would teach the model to
stop there. So a seam is put inside each, which passes through the template, and at which the text
is then tokenized in two pieces.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nebula.chat.conversation import ASSISTANT, Conversation, Message
from nebula.chat.template import marker
from nebula.data.tokenizer import without_marks

SEAM = marker("typed")
_STRUCK_OUT = re.compile("<s>.*</s>", re.DOTALL)  # in HTML


class TypedMarks:
    def __init__(self, marks: Iterable[str], start: str, ends: Iterable[str]) -> None:
        """A conversation that begins with `start`, or a reply with one of `ends`, means it."""
        self._marks = re.compile("|".join(map(re.escape, filter(None, (*marks, start)))) or "(?!)")
        self._start, self._ends = start, list(ends)

    def as_text(self, conversation: Conversation) -> Conversation:
        messages = (self._message(m, is_first=i == 0) for i, m in enumerate(conversation.messages))
        return replace(
            conversation, messages=tuple(messages), tools=self._seamed(conversation.tools)
        )

    def _message(self, message: Message, *, is_first: bool) -> Message:
        starts = [self._start] if is_first else []
        ends = self._ends if message.role == ASSISTANT else []

        def words(text: str) -> Any:
            return self._seamed(
                text if _STRUCK_OUT.search(text) else without_marks(text, starts, ends)
            )

        return replace(
            message,
            content=words(message.content),
            verbatim=message.verbatim and words(message.verbatim),
            reasoning=self._seamed(message.reasoning),
            calls=tuple(replace(c, arguments=self._seamed(c.arguments)) for c in message.calls),
        )

    def _seamed(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._marks.sub(lambda mark: mark[0][:1] + SEAM + mark[0][1:], value)
        if isinstance(value, dict):
            return {key: self._seamed(item) for key, item in value.items()}
        return type(value)(map(self._seamed, value)) if isinstance(value, list | tuple) else value
