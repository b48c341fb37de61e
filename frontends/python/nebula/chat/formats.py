"""Reads a row as a conversation, by the rules of OpenAI, TRL, ShareGPT and Alpaca.

The formats differ in their names more than in their meanings, and real files mix them. So there is
one reader, which knows each format's names.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nebula.chat.conversation import ASSISTANT, SYSTEM, TOOL, USER, Call, Conversation, Message
from nebula.data.columns import Row
from nebula.data.records import Cell, column_key, is_missing, quote

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "query")
PASSAGE_COLUMNS = ("input", "context", "passage")
REPLY_COLUMNS = frozenset({"completion", "response", "output", "answer", "chosen"})
_SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOL_COLUMNS = ("tools", "functions")
_MEDIA_COLUMNS = ("images", "videos", "audios")
_MEDIUM_COLUMNS = ("image", "video", "audio")  # beside a prompt, these may be mere links
_VERDICT_COLUMNS = ("label", "kto_tag")  # false marks a reply as a bad example
_QUOTED_PASSAGE = 40  # characters; a shorter one may be in its prompt by chance
# Those that are read beside a row's text and label.
COLUMNS = (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, "history", "chat_template_kwargs")

_CALL_ROLE = "function_call"
_ROLES = {
    **dict.fromkeys(("human", "prompter"), USER),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", _CALL_ROLE), ASSISTANT),
    **dict.fromkeys(("observation", "function", "ipython", "function_response"), TOOL),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
_KNOWN_KEYS = {
    *("role", "from", "content", "value", "refusal", "tool_calls", "function_call", "tool_call_id"),
    *_REASONING_KEYS,
    *_WEIGHT_KEYS,
}
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](system|user|human)["']""", re.DOTALL
)
# The opening tag is absent where the prompt that a model answered ended with it.
_THOUGHT = re.compile(r"(?:\s*<think>|(?!.*<think>))(.*)</think>\s*(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def holds_messages(cell: Cell) -> bool:
    """A table can hold messages only as text: JSON, or a list as Python prints it."""
    if not isinstance(cell.value, str):
        return isinstance(cell.value, list)
    if column_key(cell.column) in MESSAGE_COLUMNS:
        return bool(re.match(r"\s*\[\s*[{\]]", cell.value))
    return bool(_MESSAGES_AS_TEXT.match(cell.value)) and isinstance(_parse(cell.value), list)


def message_list(cell: Cell) -> list[Any]:
    """The messages of a cell that `holds_messages`, as the file has them."""
    return list(_structure(cell, list))


def is_conversation(row: Row) -> bool:
    return not row.prose and (holds_messages(row.text[0]) or isinstance(row.label.value, list))


def has_chat_columns(row: Row) -> bool:
    """Whether a prompt comes with a system message, earlier turns or tools."""
    return any(_filled(row, name) for name in COLUMNS)


def passages(row: Row) -> list[Cell]:
    """The columns that belong to the row's prompt by their names, and are not among its texts."""
    if column_key(row.text[0].column) not in PROMPT_COLUMNS:
        return []
    taken = {column_key(cell.column) for cell in (*row.text, row.label)}
    cells = (row.cell(name) for name in PASSAGE_COLUMNS if name not in taken)
    return [cell for cell in cells if not cell.is_empty() and not _is_quoted(cell, row.text[0])]


def _is_quoted(passage: Cell, prompt: Cell) -> bool:
    """A prompt is often stored beside the passage that it was made of."""
    text = str(passage.value).strip()
    return len(text) >= _QUOTED_PASSAGE and text in str(prompt.value)


def joined(cells: Sequence[Cell]) -> str:
    return "\n\n".join(cell.text() for cell in cells if not cell.is_empty())


def read(row: Row) -> Conversation:
    """The row's messages, or its prompt as a user's message; then its label, as the reply."""
    medium = _MEDIUM_COLUMNS if holds_messages(row.text[0]) else ()
    if media := _filled(row, *_MEDIA_COLUMNS, *medium):
        raise media.error("is filled, but only text can be trained on; remove such rows")
    if holds_messages(row.text[0]):
        messages = _messages(row.text[0])
        if other := next((cell for cell in row.text[1:] if not cell.is_empty()), None):
            raise other.error("cannot be joined to a list of messages; put it in one of them")
    else:
        messages = [*_history(row), Message(USER, joined(row.text))]
    if row.has_label_column:
        if holds_messages(row.text[0]):
            messages = [replace(message, learned=False) for message in messages]
        completion = _completion(row)
        # Preference data repeats the prompt at the start of each answer.
        given = [(m.role, m.content) for m in messages]
        repeats = given == [(m.role, m.content) for m in completion[: len(given)]]
        messages += completion[len(given) :] if repeats else completion
    system = _filled(row, *_SYSTEM_COLUMNS)
    if system and not (messages and messages[0].role == SYSTEM):
        messages.insert(0, Message(SYSTEM, system.text()))
    return Conversation(tuple(messages), _tools(row), _options(row))


def read_to_learn(row: Row) -> Conversation:
    """Refuses a row whose other columns say that its messages are not all there is to learn."""
    conversation = read(row)
    is_answered = not conversation.messages or conversation.messages[-1].role == ASSISTANT
    if not is_answered and (reply := _filled(row, *sorted(REPLY_COLUMNS))):
        raise reply.error(
            "seems to answer the last message, but would be left out; "
            f"set label = {quote(reply.column)} under [data]"
        )
    verdict = _filled(row, *_VERDICT_COLUMNS)
    if verdict and str(verdict.value).lower() == "false":
        raise verdict.error(
            "is false, which marks the reply as a bad example, but training would teach it; "
            "remove such rows, or rename the column if it means something else"
        )
    return conversation


def _filled(row: Row, *names: str) -> Cell | None:
    taken = {column_key(cell.column) for cell in (*row.text, row.label)}
    cells = (row.cell(name) for name in names if name in row.fields and name not in taken)
    return next((c for c in cells if not c.is_empty() and c.value not in ("[]", "{}", {})), None)


def _completion(row: Row) -> list[Message]:
    label = row.label
    if label.is_empty():
        raise label.error("is empty; give the row a completion, or remove it")
    if holds_messages(row.text[0]) and _is_message_list([message := _parse(label.value)]):
        return _messages(label.holding([message]))
    as_text = holds_messages(row.text[0]) and _is_message_list(_parse(label.value))
    if as_text or isinstance(label.value, list):
        return _messages(label)
    return [_reply(label.text())]


def _is_message_list(value: Any) -> bool:
    items = value if isinstance(value, list) else ()
    return bool(items) and all(isinstance(i, dict) and ("role" in i or "from" in i) for i in items)


def _history(row: Row) -> Iterator[Message]:
    """Alpaca's earlier turns are pairs, whose replies are learned too. Others' are messages."""
    if not (cell := _filled(row, "history")):
        return
    turns = _structure(cell, list)
    if _is_message_list(turns):
        yield from _messages(cell)
        return
    for pair in turns:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise cell.error(f"holds {quote(pair)}; write each turn as [prompt, reply]")
        yield Message(USER, cell.holding(pair[0]).text())
        yield _reply(cell.holding(pair[1]).text())


def _reply(text: str) -> Message:
    if thought := _THOUGHT.fullmatch(text):
        return Message(ASSISTANT, thought[2], thought[1].strip(), learned=True, verbatim=text)
    return Message(ASSISTANT, text, learned=True)


def _messages(cell: Cell) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[Call] = []
    for item in _structure(cell, list):
        message = _message(cell, item)
        if message.role == ASSISTANT:
            unanswered = list(message.calls)
        elif message.role == TOOL and unanswered:
            # Results that name no call answer the calls in order.
            call = next((c for c in unanswered if c.id and c.id == message.call_id), unanswered[0])
            unanswered.remove(call)
            extra = {"name": call.name, **message.extra}
            message = replace(message, call_id=message.call_id or call.id, extra=extra)
        messages.append(message)
    return messages


def _message(cell: Cell, item: Any) -> Message:
    fields = {k: v for k, v in item.items() if not is_missing(v)} if isinstance(item, dict) else {}
    name, content = _first(fields, "role", "from"), _first(fields, "content", "value", "refusal")
    calls = _first(fields, "tool_calls", "function_call")
    if not isinstance(name, str) or (content is None and not calls):
        raise cell.error(f'has the message {quote(item)}; each needs a "role" and a "content"')
    role = _ROLES.get(column_key(name), column_key(name))
    extra = {key: value for key, value in fields.items() if key not in _KNOWN_KEYS}
    parts = _parts(cell, content, role)
    if role != ASSISTANT:
        call_id = cell.holding(fields.get("tool_call_id")).text() or None
        return Message(role, parts["text"], call_id=call_id, extra=extra)

    message = replace(_reply(parts["text"]), learned=_is_learned(cell, fields), extra=extra)
    given = (cell.holding(fields.get(key)).text() for key in _REASONING_KEYS)
    if reasoning := next(filter(str.strip, (*given, parts["reasoning"])), None):
        if message.reasoning not in ("", reasoning.strip()):
            raise cell.error("has a reply with reasoning both in a field and in its content")
        message = replace(message, reasoning=reasoning)
    sources = [calls, *parts["calls"]]
    if column_key(name) == _CALL_ROLE:
        sources += _TAGGED_CALL.findall(message.content) or [message.content]
        thought = message.verbatim and message.verbatim.removesuffix(message.content)
        message = replace(message, content="", verbatim=thought)
    found = (call for source in sources if source for call in _calls(cell.holding(source)))
    return replace(message, calls=tuple(found))


def _parts(cell: Cell, content: Any, role: str) -> dict[str, Any]:
    """The content's text, reasoning and calls."""
    found: dict[str, Any] = {"text": "", "reasoning": "", "calls": []}
    parts = content if isinstance(content, list) else [content]
    if role == TOOL and not isinstance(content, str) and not _are_parts(parts):
        return {**found, "text": json.dumps(content, ensure_ascii=False, default=str)}
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else "text"
        value = _first(part, "text", "value", str(kind)) if isinstance(part, dict) else part
        if kind in ("text", "input_text", "output_text", "refusal"):
            found["text"] += cell.holding(value).text()
        elif kind in ("reasoning", "thinking") and role == ASSISTANT:
            found["reasoning"] += _parts(cell, value, role)["text"]
        elif kind == "tool_call" and role == ASSISTANT:
            found["calls"].append(value)
        else:
            raise cell.error(
                f"has a part of the type {quote(kind)}, but only text can be trained on; "
                "remove the part, or the row"
            )
    return found


def _are_parts(values: Sequence[Any]) -> bool:
    """A tool may answer with any JSON, which is told from a list of parts by their types."""
    kinds = ("text", "input_text", "image", "image_url", "input_image", "input_audio")
    return bool(values) and all(isinstance(v, dict) and v.get("type") in kinds for v in values)


def _is_learned(cell: Cell, fields: Mapping[str, Any]) -> bool:
    weight = _first(fields, *_WEIGHT_KEYS)
    if weight not in (None, 0, 1):
        raise cell.error(f"has a reply of weight {quote(weight)}; a weight is 0 or 1")
    return bool(weight != 0)


def _calls(cell: Cell) -> Iterator[Call]:
    found = _structure(cell, list | dict)
    for item in found if isinstance(found, list) else [found]:
        call = (item.get("function") or item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise cell.error(f'has the tool call {quote(item)}; each needs a "name"')
        arguments = _parse(_first(call, "arguments", "parameters", "args", "input") or {})
        if not isinstance(arguments, dict):
            raise cell.error(f"has a call with the arguments {quote(arguments)}, not a JSON object")
        yield Call(call["name"], arguments, cell.holding(item.get("id")).text() or None)


def _tools(row: Row) -> tuple[Mapping[str, Any], ...]:
    if not (cell := _filled(row, *_TOOL_COLUMNS)):
        return ()
    found = _structure(cell, list | dict)
    tools = [_parse(tool) for tool in (found if isinstance(found, list) else [found])]
    for tool in tools:
        if not isinstance(tool, dict):
            raise cell.error(f"has the tool {quote(tool)}; describe each by a JSON schema")
    return tuple(
        {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        if "name" in tool
        else tool
        for tool in tools
    )


def _options(row: Row) -> Mapping[str, Any]:
    cell = _filled(row, "chat_template_kwargs")
    return {k: v for k, v in _structure(cell, dict).items() if v is not None} if cell else {}


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _structure(cell: Cell, kind: Any) -> Any:
    is_parquet = cell.place.path.suffix.lower() in (".parquet", ".pq")
    value = _parse(_without_nulls(cell.value) if is_parquet else cell.value)
    if not isinstance(value, kind):
        what = "object" if kind is dict else "list"
        raise cell.error(f"holds {quote(value)}, which is not a JSON {what}")
    return value


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parse(value: Any) -> Any:
    """Decodes JSON, and what pandas writes to a CSV file. Anything else comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        # NumPy prints an array's items on lines of their own, without commas.
        return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
