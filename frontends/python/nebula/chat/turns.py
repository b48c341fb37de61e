"""Finds what a model writes in its turn, under any chat template.

The template renders the history with its generation prompt, which is what the model is given in
use, and then the history with the reply. What the second text adds is the model's, up to the mark
that ends a turn. The reply's text is never looked for: it may be empty, be rewritten, or occur in
the history.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nebula.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    TOOL,
    USER,
    Call,
    ChatError,
    Conversation,
    Message,
)
from nebula.chat.template import Reasoning, Template, marker, thinking_mode, with_thinking

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_THOUGHT_START = re.compile(r"\A\s*<think>\s*")
_EMPTY_THOUGHT = re.compile(r"\A\s*(<think>\s*)?</think>\s*")
_REPLY = Message(ASSISTANT, marker("reply"))
_CALL = Message(ASSISTANT, calls=(Call(marker("tool"), {"key": marker("argument")}),))


@dataclass(frozen=True)
class Turn:
    prompt: str
    written: str  # ends with the closing mark
    trailer: str  # what the template adds after that, such as a line break
    learned: tuple[range, ...]  # characters of the three together
    thinking: bool | None  # the mode that the prompt was asked for in


@dataclass(frozen=True)
class _Split:
    history: Conversation  # with the options that gave the prompt
    prompt: str
    rest: str
    mask: tuple[range, ...] = ()


class Turns:
    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template = template
        self._eos: str = tokenizer.eos_token or ""
        marks = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._mark = re.compile("|".join(map(re.escape, marks)) or "(?!)")

    def turn(self, history: Conversation, reply: Message) -> Turn:
        split = self._split(history, reply)
        closing, trailer = self._ending
        written = split.rest.removesuffix(trailer)
        if not closing:
            closing, trailer = self._next_opening(calls=bool(reply.calls)), ""
            written += closing
        elif written == split.rest:
            written = written.rstrip()
            trailer = split.rest[len(written) :]
        whole = range(len(split.prompt), len(split.prompt) + len(written))
        learned = _masked(split.mask, whole, written, closing, trailer) or (whole,)
        return Turn(split.prompt, written, trailer, learned, thinking_mode(split.history))

    @property
    def closing(self) -> str:
        """What the model writes to end a reply of words."""
        return (self._ending[0] or self._next_opening(calls=False)).strip()

    @property
    def marks(self) -> set[str]:
        """The tokens that open and close turns. Those of reasoning belong in a message's text."""
        question = self._template.question
        opening = _after(question.messages[0].content, self._template.prompt(question))
        found = {*self._mark.findall(opening + self._gap_before_user + self.closing), self._eos}
        with suppress(ChatError):  # a template need not take calls
            found.update(self._mark.findall(self.turn(question, _CALL).written)[-1:])
        with suppress(ChatError):  # or a system message
            system = Message(SYSTEM, marker("system"))
            text = self._template.prompt(Conversation((system, *question.messages)))
            found.update(self._mark.findall(text.partition(system.content)[0]))
        return {mark for mark in found if mark.startswith(("<", "[")) and "think" not in mark}

    # Where a turn starts.

    def _split(self, history: Conversation, reply: Message) -> _Split:
        place = self._template.reasoning
        if place is Reasoning.NOWHERE:
            reply = replace(reply, reasoning="")
        stripped = place is Reasoning.STRIPPED or (
            place is Reasoning.BESIDE_CALLS and not reply.calls
        )
        if reply.reasoning and stripped:
            return self._with_own_thought(history, reply)
        if reply.reasoning and place in (Reasoning.FIELD_IF_THINKING, Reasoning.BESIDE_CALLS):
            history = with_thinking(history, True)
        # A model with two modes writes a reply in the one that suits it.
        for mode in (history, with_thinking(history, bool(reply.reasoning))):
            prompt, whole = self._template.prompt(mode), self._template.render(mode.then(reply))
            if whole.text.startswith(prompt):
                return _Split(mode, prompt, whole.text[len(prompt) :], whole.mask)
        return self._split_at_seam(history, reply)

    def _with_own_thought(self, history: Conversation, reply: Message) -> _Split:
        """For templates that treat every reply as history, whose reasoning is gone."""
        words = _EMPTY_THOUGHT.sub("", self._split(history, replace(reply, reasoning="")).rest)
        history = with_thinking(history, True)
        prompt = self._template.prompt(history)
        if self._template.reasoning is Reasoning.BESIDE_CALLS:
            opening, closing = self._thought_marks
        else:
            opening = "" if _OPEN_THOUGHT.search(prompt) else "<think>\n"
            closing = _thought_end(prompt + opening)
        return _Split(history, prompt, opening + reply.reasoning.strip() + closing + words)

    @cached_property
    def _thought_marks(self) -> tuple[str, str]:
        """What the template writes around the reasoning that precedes a call."""
        question, thought = with_thinking(self._template.question, True), marker("thought")
        bare = self._split(question, _CALL).rest
        thinking = self._split(question, replace(_CALL, reasoning=thought)).rest
        opening, _, closing = thinking.removesuffix(bare).partition(thought)
        return opening, closing

    def _split_at_seam(self, history: Conversation, reply: Message) -> _Split:
        """For templates that change the history, or a turn's opening, once a reply follows.

        Only what follows the history's last words is compared, and the prompt has the last say.
        """
        seam, last = marker("seam"), history.messages[-1]
        marked = history.before(-1).then(replace(last, content=seam, verbatim=None))
        prompt = self._template.prompt(history)
        asked = _after(seam, self._template.prompt(marked))
        answered = _after(seam, self._template.render(marked.then(reply)).text)
        if answered.startswith(asked):
            return _Split(history, prompt, answered[len(asked) :])

        plain = _after(seam, self._template.render(marked.then(_REPLY)).text)
        opening = plain.partition(_REPLY.content)[0]
        thinks = bool(reply.reasoning)
        if opened := _OPEN_THOUGHT.search(asked):
            opening = asked[: opened.start()]
        if asked.startswith(opening) and answered.startswith(opening) and (opened or not thinks):
            rest = answered[len(opening) :]
            if opened and thinks:
                rest = _THOUGHT_START.sub("", rest)
            elif opened:
                rest = _thought_end(prompt) + _EMPTY_THOUGHT.sub("", rest)
            return _Split(history, prompt, rest)
        # The reply contradicts the prompt, as by reasoning where the row forbids it.
        shared = len(os.path.commonprefix([asked, answered]))  # noqa: RUF071
        return _Split(history, prompt.removesuffix(asked[shared:]), answered[shared:])

    # Where it ends.

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What follows a last reply's words: the closing mark, if any, and the trailer."""
        answered = self._template.question.then(_REPLY)
        ending = _after(_REPLY.content, self._template.render(answered).text)
        # Phi's templates put the end token after the last turn's own closing mark.
        for closing in (ending.rstrip(), ending.rstrip().removesuffix(self._eos).rstrip()):
            if closing and self._gap_before_user.startswith(closing):
                break
        else:
            # gpt-oss closes only its last turn as the model does, and some always open another.
            mark = self._mark.search(ending)
            closing = ending[: mark.end()] if mark else ending.rstrip()
        if self._eos and self._eos in closing:
            closing = closing[: closing.index(self._eos) + len(self._eos)]
        return closing, ending[len(closing) :]

    def _next_opening(self, *, calls: bool) -> str:
        """Where turns have no closing mark, as in GLM, the model stops by opening the next one."""
        gap = self._gap_before_result if calls else self._gap_before_user
        if (mark := self._mark.search(gap)) and not gap[: mark.start()].strip():
            return gap[: mark.end()]
        return self._eos

    @cached_property
    def _gap_before_user(self) -> str:
        following = Message(USER, marker("next"))
        text = self._template.prompt(self._template.question.then(_REPLY, following))
        return text.rpartition(_REPLY.content)[2].partition(following.content)[0]

    @cached_property
    def _gap_before_result(self) -> str:
        key, called = _CALL.calls[0].arguments["key"], self._template.question.then(_CALL)
        own = _after(key, self._template.render(called).text).removesuffix(self._ending[1])
        answered = self._template.render(called.then(Message(TOOL, marker("next")))).text
        return _after(key, answered).removeprefix(own)


def _after(word: str, text: str) -> str:
    if word not in text:
        raise ChatError("has messages that the model's chat template leaves out; use another model")
    return text.rpartition(word)[2]


def _thought_end(opened: str) -> str:
    """The closing tag, on a line of its own if the opening tag has one."""
    return "\n</think>\n\n" if opened.endswith("\n") else "</think>"


def _masked(
    mask: tuple[range, ...], turn: range, written: str, closing: str, trailer: str
) -> tuple[range, ...]:
    """What the template's own mask marks in this turn, and the closing mark. Nothing if unsound.

    A block inside a macro is reported at the wrong place, and some templates mark words but not
    calls. Either shows in that the reply's end is not covered.
    """
    words = written.removesuffix(closing).rstrip()
    end = turn.start + len(words)
    if not words or not any(end - 1 in span for span in mask):
        return ()
    limit = turn.stop + len(trailer) - len(trailer.lstrip())
    spans = (range(max(span.start, turn.start), min(span.stop, limit)) for span in mask)
    return (*filter(None, spans), range(end, turn.stop))
