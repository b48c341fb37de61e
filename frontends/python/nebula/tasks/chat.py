"""Conversations: puts messages through the model's chat template and finds the replies in it."""

from typing import Any

from nebula.data.records import Cell, quote
from nebula.data.tokenizer import Tokenizer

Message = dict[str, Any]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_conversation(cell: Cell) -> bool:
    """A table can hold messages only as JSON text, which is believed under the usual names."""
    named = cell.column.casefold() in ("messages", "conversations")
    return isinstance(cell.structure() if named else cell.value, list)


def messages(cell: Cell) -> list[Message]:
    result = []
    for item in cell.structure():
        message = dict(item) if isinstance(item, dict) else {}
        if "from" in message and "value" in message:
            role = cell.holding(message["from"]).text()
            message = {"role": _SHAREGPT_ROLES.get(role, role), "content": message["value"]}
        if "role" not in message or "content" not in message:
            raise cell.error(f'has the message {quote(item)}; each needs a "role" and a "content"')
        result.append({**message, "content": cell.holding(message["content"]).text()})
    return result


def render(cell: Cell, turns: list[Message], tokenizer: Tokenizer, *, reply_next: bool) -> str:
    from jinja2 import TemplateError

    if not tokenizer.hf.chat_template:
        raise cell.error(
            "holds messages, but the model has no chat template; use its instruction-tuned "
            "version, or give the data as prompt and completion"
        )
    try:
        return tokenizer.hf.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=reply_next
        )
    except (TemplateError, ValueError) as failure:
        raise cell.error(f"is refused by the model's chat template: {failure}") from None


def render_with_replies(cell: Cell, tokenizer: Tokenizer) -> tuple[str, list[range]]:
    """The conversation's text, and the characters of each reply with the mark that ends it."""
    turns = messages(cell)
    replies = [i for i, turn in enumerate(turns) if turn["role"] == "assistant" and i > 0]
    if not replies:
        raise cell.error('has no reply to learn from; give replies the role "assistant"')
    text = render(cell, turns, tokenizer, reply_next=False)
    spans: list[range] = []
    for i in replies:
        before = render(cell, turns[:i], tokenizer, reply_next=True)
        through = render(cell, turns[: i + 1], tokenizer, reply_next=False)
        if not (text.startswith(through) and through.startswith(before)):
            return text, _find_replies(cell, turns, text, tokenizer)
        spans.append(range(len(before), len(through)))
    return text, spans


def _find_replies(cell: Cell, turns: list[Message], text: str, tokenizer: Tokenizer) -> list[range]:
    """For templates that write a turn differently once others follow it, as reasoning models do."""
    spans, end = [], 0
    for turn in turns:
        content = turn["content"].strip()
        if (start := text.find(content, end)) < 0:
            raise cell.error(
                "has a message that the model's chat template rewrites, so its replies cannot be "
                "found; give each reply a row of its own, as prompt and completion"
            )
        end = start + len(content)
        if turn["role"] == "assistant":
            mark = tokenizer.hf.eos_token or ""
            spans.append(range(start, end + len(mark) * text.startswith(mark, end)))
    return spans
