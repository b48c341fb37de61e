"""Causal language modelling on packed text, prompts with completions, or conversations.

Labels stand at their own tokens' positions, as for `transformers`; the compiler shifts them.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nebula.data.columns import Columns, Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import IGNORED, TensorLayout
from nebula.tasks import chat
from nebula.tasks.task import (
    TEXT_COLUMNS,
    Decoding,
    Example,
    Model,
    Scores,
    Setup,
    Task,
    batches,
    perplexity,
)

_NEW_TOKENS = 64


class CausalLm(Task):
    auto_class = "AutoModelForCausalLM"
    usual_columns = (
        Columns(("messages",)),
        Columns(("conversations",)),
        Columns(("prompt",), "completion"),
        Columns(("prompt",), "response"),
        Columns(("instruction", "input"), "output"),
        Columns(("instruction",), "output"),
        Columns(("instruction",), "response"),
        Columns(("question",), "answer"),
        *(Columns((name,)) for name in TEXT_COLUMNS),
    )
    options = frozenset({"label"})
    shifts_labels = True
    generates = True

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        layouts = super().layouts(tokenizer)
        layouts.pop("token_type_ids", None)
        return layouts

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for has_replies, group in itertools.groupby(rows, _has_replies):
            yield from (_replies if has_replies else _packed)(group, setup)

    def loss_scores(self, loss: float) -> Scores:
        return perplexity(loss)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        limit = setup.tokenizer.position_limit
        new_tokens = decoding.max_new_tokens or _NEW_TOKENS
        for row in rows:
            ids = _prompt_ids(row, setup.tokenizer)
            if not ids or (limit and len(ids) >= limit):
                raise row.place.error(
                    f"the prompt has {len(ids)} tokens; the model needs at least one, and "
                    "fewer than it has positions"
                )
            room = min(new_tokens, limit - len(ids)) if limit else new_tokens
            (new,) = model.generate([_inputs(ids)], replace(decoding, max_new_tokens=room))
            # Decoded with the prompt, since some tokenizers drop the space that begins a text.
            whole, prompt = setup.tokenizer.decode(ids + new), setup.tokenizer.decode(ids)
            yield {"text": whole[len(prompt) :]}


def _has_replies(row: Row) -> bool:
    return row.has_label_column or chat.is_conversation(row.text[0])


def _inputs(ids: list[int]) -> Inputs:
    return {"input_ids": ids, "attention_mask": [1] * len(ids)}


def _prompt(row: Row) -> str:
    return "\n\n".join(cell.text() for cell in row.text if not cell.is_empty())


def _prompt_ids(row: Row, tokenizer: Tokenizer) -> list[int]:
    cell = row.text[0]
    if not chat.is_conversation(cell):
        (tokens,) = tokenizer.tokens([_prompt(row).rstrip("\n") if row.prose else _prompt(row)])
        ids = tokens.inputs["input_ids"]
        return ids[:-1] if ids[-1:] == [tokenizer.eos_id] else ids
    turns = chat.messages(cell)
    if turns and turns[-1]["role"] == "assistant":
        turns.pop()
    text = chat.render(cell, turns, tokenizer, reply_next=True)
    return tokenizer.tokens([text], special=False)[0].inputs["input_ids"]


def _ended(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    eos = tokenizer.eos_id
    return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]


def _packed(rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
    """Joins all text and cuts it into full rows. A document ends with the end token."""
    pending: list[int] = []
    for prose, group in itertools.groupby(rows, lambda row: row.prose):
        for batch in batches(group):
            for tokens in setup.tokenizer.tokens(list(map(_prompt, batch)), special=not prose):
                ids = tokens.inputs["input_ids"]
                pending += ids if prose else _ended(ids, setup.tokenizer)
            full = len(pending) - len(pending) % setup.max_length
            for block in batches(pending[:full], setup.max_length):
                yield Example({**_inputs(block), "labels": block})
            del pending[:full]
    if len(pending) > 1:
        yield Example({**_inputs(pending), "labels": pending})


def _replies(rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
    for row in rows:
        ids, labels = (_completion if row.has_label_column else _conversation)(row, setup.tokenizer)
        ids, labels, cut = ids[: setup.max_length], labels[: setup.max_length], len(ids)
        # Nothing predicts the first token, so its label does not count.
        if all(label == IGNORED for label in labels[1:]):
            setup.tally.count(Event.NO_LABELS, row.place)
            continue
        if cut > setup.max_length:
            setup.tally.count(Event.TRUNCATED, row.place)
        yield Example({**_inputs(ids), "labels": labels})


def _completion(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    if row.label.is_empty():
        raise row.label.error("is empty; give the row a completion, or remove it")
    prompt, completion = _prompt(row), row.label.text()
    # The space belongs to the completion, so that the bare prompt is what the model continues.
    space = "" if prompt[-1].isspace() or completion[0].isspace() else " "
    text = prompt + space + completion
    ids, labels = _labelled(text, [range(len(prompt), len(text))], tokenizer, special=True)
    ids = _ended(ids, tokenizer)
    return ids, labels[: len(ids) - 1] + ids[-1:]


def _conversation(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    text, replies = chat.render_with_replies(row.text[0], tokenizer)
    return _labelled(text, replies, tokenizer, special=False)  # the template writes its own


def _labelled(
    text: str, spans: Sequence[range], tokenizer: Tokenizer, *, special: bool
) -> tuple[list[int], list[int]]:
    """Tokenizes the text whole, and labels each token whose last character lies in a span."""
    (tokens,) = tokenizer.tokens([text], special=special)
    ids = tokens.inputs["input_ids"]
    learned = (any(end - 1 in span for span in spans) for _, end in tokens.offsets)
    return ids, [token if keep else IGNORED for token, keep in zip(ids, learned, strict=True)]
