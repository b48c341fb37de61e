"""A conversation, whatever format it came in and whatever template it will go through."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

SYSTEM, DEVELOPER, USER, ASSISTANT, TOOL = "system", "developer", "user", "assistant", "tool"


class ChatError(Exception):
    """A fault in a conversation. The text completes "the conversation ..."."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    learned: bool = False  # a reply to train on, not just context
    # The content with its <think> block, if the file has the reasoning there.
    verbatim: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name`, for the template


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...] = ()  # JSON schemas, in OpenAI's form
    options: Mapping[str, Any] = field(default_factory=dict)  # variables for the template

    def before(self, index: int) -> "Conversation":
        return replace(self, messages=self.messages[:index])

    def then(self, *messages: Message) -> "Conversation":
        return replace(self, messages=self.messages + messages)
