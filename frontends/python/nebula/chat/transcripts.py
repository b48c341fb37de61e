"""Turns a conversation into the texts that a model trains on, or the prompt that it answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nebula.chat.conversation import ASSISTANT, TOOL, USER, Call, ChatError, Conversation, Message
from nebula.chat.template import Template, made_up_tool, marker
from nebula.chat.turns import Turn, Turns
from nebula.chat.typed_marks import TypedMarks

_REMEMBERED_SHAPES = 4096


@dataclass(frozen=True)
class Transcript:
    text: str  # may hold the seams of typed_marks.py
    learned: tuple[range, ...]  # characters
    ends: tuple[int, ...]  # where each reply's closing mark ends


@dataclass(frozen=True)
class Transcribed:
    transcripts: list[Transcript]
    is_whole: bool  # or else the template has no place for some reasoning, or words beside a call
    thinking: list[bool | None]  # the mode of each reply


class Transcriber:
    def __init__(self, tokenizer: Any, *, with_tools: bool) -> None:
        self._template = Template(tokenizer, with_tools=with_tools)
        self._turns = Turns(self._template, tokenizer)
        ends = (tokenizer.eos_token or "", self.closing)
        self._typed = TypedMarks(self._turns.marks, tokenizer.bos_token or "", ends)
        self._whole_shapes: dict[str, bool] = {}

    @property
    def closing(self) -> str:
        return self._turns.closing

    def prompt(self, conversation: Conversation) -> str:
        """What the model is given to reply to. A reply at the conversation's end is left out."""
        if conversation.messages and conversation.messages[-1].role == ASSISTANT:
            conversation = conversation.before(-1)
        if not conversation.messages:
            raise ChatError("has no message to reply to")
        prompt = self._template.prompt(self._typed.as_text(conversation))
        self._check_history(_shape(conversation))
        return prompt

    def transcribe(self, conversation: Conversation) -> Transcribed:
        """Each reply follows the very prompt that the model would be given for it.

        Replies share a text as long as the template leaves earlier turns as they were written.
        """
        transcripts: list[Transcript] = []
        turns = [turn for _, turn in self._learned_turns(self._typed.as_text(conversation))]
        for turn in turns:
            text = turn.prompt + turn.written
            transcript = Transcript(text + turn.trailer, turn.learned, (len(text),))
            last = transcripts[-1] if transcripts else None
            if last and turn.prompt.startswith(
                last.text[: max(span.stop for span in last.learned)]
            ):
                transcripts.pop()
                learned, ends = last.learned + turn.learned, last.ends + transcript.ends
                transcript = Transcript(transcript.text, learned, ends)
            transcripts.append(transcript)
        if not transcripts:
            raise ChatError(
                'has no reply to learn from; a reply has the role "assistant", follows another '
                "message, and has a weight other than 0"
            )
        is_whole = self._is_whole(_shape(conversation))
        return Transcribed(transcripts, is_whole, [turn.thinking for turn in turns])

    def _learned_turns(self, conversation: Conversation) -> Iterator[tuple[int, Turn]]:
        for index, message in enumerate(conversation.messages):
            history = conversation.before(index)
            if not message.learned or not history.messages:
                continue
            try:
                yield index, self._turns.turn(history, message)
            except ChatError:
                # A template may have no prompt for a greeting that precedes the user's first words.
                is_last = index == len(conversation.messages) - 1
                if is_last or any(earlier.role == USER for earlier in history.messages):
                    raise

    def _is_whole(self, shape: Conversation) -> bool:
        """Templates pass over what they do not know, so each part's marker is looked for."""
        if (key := repr(shape)) not in self._whole_shapes:
            if len(self._whole_shapes) == _REMEMBERED_SHAPES:
                self._whole_shapes.clear()
            turns = list(self._learned_turns(shape))
            self._check_history(shape.before(turns[-1][0]))
            written = [(shape.messages[index], turn.written) for index, turn in turns]
            for reply, text in written:
                _check_message(reply, text)
            self._whole_shapes[key] = all(
                reply.reasoning in text and reply.content in text for reply, text in written
            )
        return self._whole_shapes[key]

    def _check_history(self, shape: Conversation) -> None:
        """A part may vanish from later prompts, as Mistral's system message does after a call."""
        roles = [message.role for message in shape.messages]
        asked = [i for i in range(1, len(roles)) if roles[i - 1 : i + 1] == [USER, ASSISTANT]]
        prompts = "".join(self._template.prompt(shape.before(i)) for i in (*asked, len(roles)))
        if shape.tools and marker("offered") not in prompts:
            raise _left_out("tools", "describe them in the system message instead")
        for message in shape.messages:
            _check_message(message, prompts)


def _shape(conversation: Conversation) -> Conversation:
    """The conversation with a marker in place of each part."""
    tool = marker("tool")
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, message in enumerate(conversation.messages):
        content = marker(f"{index}c") if message.content.strip() else ""
        reasoning = marker(f"{index}r") if message.reasoning else ""
        verbatim = f"<think>{reasoning}</think>{content}" if message.verbatim else None
        ids = [f"{index:05}{number:04}" for number in range(len(message.calls))]
        calls = tuple(Call(tool, {"key": marker(id_)}, id_) for id_ in ids)
        unanswered = ids or unanswered
        call_id = unanswered.pop(0) if message.role == TOOL and unanswered else None
        extra = {"name": tool} if message.role == TOOL else {}
        messages.append(
            Message(
                message.role, content, reasoning, calls, call_id, message.learned, verbatim, extra
            )
        )
    tools = (made_up_tool(tool), made_up_tool(marker("offered"))) if conversation.tools else ()
    return replace(conversation, messages=tuple(messages), tools=tools)


def _check_message(message: Message, text: str) -> None:
    shown = [call.arguments["key"] in text for call in message.calls]
    if any(shown) and not all(shown):
        raise _left_out("several tool calls in one reply", "give each call a reply of its own")
    if not all(shown):
        raise _left_out("tool calls", "write them into the content")
    if not message.calls and message.content not in text:
        raise _left_out(f'a "{message.role}" message in a place', "join it to another message")


def _left_out(part: str, remedy: str) -> ChatError:
    return ChatError(
        f"has {part} that the model's chat template would leave out; {remedy}, or use a model "
        "whose template writes such a conversation whole"
    )
