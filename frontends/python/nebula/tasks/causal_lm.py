"""Causal language modelling on packed text, prompts with completions, or conversations.

Labels stand at their own tokens' positions, as for `transformers`; the compiler shifts them.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nebula.chat import formats
from nebula.data.columns import Columns, Row
from nebula.data.records import column_key, quote
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import IGNORED, TensorLayout
from nebula.tasks.causal_forms import Form, Kind, form_of, kind_of, suits_template
from nebula.tasks.causal_tokens import Conversations, Documents, Labelled
from nebula.tasks.task import (
    TEXT_COLUMNS,
    Decoding,
    Example,
    Model,
    Scores,
    Setup,
    Task,
    perplexity,
)

_NEW_TOKENS = 64


class CausalLm(Task):
    auto_class = "AutoModelForCausalLM"
    usual_columns: Sequence[Columns] = (
        Columns(("messages",)),
        Columns(("conversations",)),
        Columns(("prompt",), "completion"),
        Columns(("prompt",), "response"),
        Columns(("instruction", "input"), "output", second_optional=True),
        Columns(("instruction",), "output"),
        Columns(("instruction", "context"), "response", second_optional=True),
        Columns(("instruction",), "response"),
        Columns(("question", "context"), "answer", second_optional=True),
        Columns(("question",), "answer"),
        *(Columns((name,)) for name in TEXT_COLUMNS),
        Columns(("conversation",)),
        Columns(("question",), "response"),
        Columns(("query",), "response"),
    )
    usual_columns = tuple(replace(columns, in_pieces=True, mixes=True) for columns in usual_columns)
    options = frozenset({"label"})
    generates = True
    takes_chat = True

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        layouts = super().layouts(tokenizer)
        layouts.pop("token_type_ids", None)
        return layouts

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        if "form" not in setup.facts:
            setup.facts["form"] = form_of(setup, self.usual_columns).value
        is_chat = Form(setup.facts["form"]).is_chat
        documents, conversations = Documents(setup), Conversations(setup)
        for kind, group in itertools.groupby(_counted(rows, setup, is_chat), kind_of):
            if kind is Kind.TEXT:
                yield from (Example({**_inputs(i), "labels": i}) for i in documents.packed(group))
                continue
            for row in with_passages(group, setup):
                with setup.tally.broken.catching():
                    if kind is Kind.CONVERSATION or is_chat:
                        yield from _examples(conversations.labelled(row), row, setup)
                    else:
                        yield from _examples([documents.completed(row)], row, setup)
        record_facts(documents, conversations, setup)

    def loss_scores(self, loss: float) -> Scores:
        return perplexity(loss)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        limit = setup.tokenizer.position_limit
        new_tokens = decoding.max_new_tokens or _NEW_TOKENS
        documents, conversations = Documents(setup), Conversations(setup)
        for row in with_passages(rows, setup):
            if _is_asked_as_chat(row, setup):
                ids = conversations.prompt(row, setup.facts.get("thinking"))
            else:
                ids = documents.prompt(row)
            if not ids or (limit and len(ids) >= limit):
                raise row.place.error(
                    f"the prompt has {len(ids)} tokens; the model needs at least one, and "
                    "fewer than it has positions"
                )
            room = min(new_tokens, limit - len(ids)) if limit else new_tokens
            (new,) = model.generate([_inputs(ids)], replace(decoding, max_new_tokens=room))
            stop_ids = conversations.stop_ids.union(setup.facts.get("stop_ids", ()))
            new = new[: next((i for i, token in enumerate(new) if token in stop_ids), None)]
            # Decoded with the prompt, since some tokenizers drop the space that begins a text.
            text = setup.tokenizer.decode(ids + new)[len(setup.tokenizer.decode(ids)) :]
            for closing in conversations.stop_texts:
                text = text.partition(closing)[0]
            yield {"text": text}


def _inputs(ids: list[int]) -> Inputs:
    return {"input_ids": ids, "attention_mask": [1] * len(ids)}


def _examples(sequences: Iterable[Labelled], row: Row, setup: Setup) -> Iterator[Example]:
    for ids, labels in sequences:
        kept = labels[: setup.max_length]
        # Nothing predicts the first token, so its label does not count.
        if all(label == IGNORED for label in kept[1:]):
            setup.tally.count(Event.NO_LABELS, row.place)
            continue
        if len(ids) > setup.max_length:
            setup.tally.count(Event.TRUNCATED, row.place)
        yield Example({**_inputs(ids[: setup.max_length]), "labels": kept})


def record_facts(documents: Documents, conversations: Conversations, setup: Setup) -> None:
    """Notes what using the trained model takes."""
    for mode, _ in conversations.thinking.most_common(1):
        setup.facts.setdefault("thinking", mode)  # the training rows come first
    if stop_ids := conversations.stop_ids.union(
        documents.stop_ids, setup.facts.get("stop_ids", ())
    ):
        setup.facts["stop_ids"] = sorted(stop_ids)
    for text in conversations.stop_texts:
        setup.tally.remark(
            f"the chat template ends a reply with {quote(text)}, which is not one token; "
            "where the model is served, give that text as a stop string"
        )


def _counted(rows: Iterable[Row], setup: Setup, is_chat: bool) -> Iterator[Row]:
    """Passes the rows on. If they are of several kinds, says what each file held."""
    counts: Counter[tuple[str, Kind]] = Counter()
    for row in rows:
        counts[row.place.path.name, kind_of(row)] += 1
        yield row
    if len({kind for _, kind in counts}) > 1:
        ways = {
            Kind.TEXT: "as plain text",
            Kind.PROMPT: "through the chat template" if is_chat else "with completions",
            Kind.CONVERSATION: "through the chat template",
        }
        files = (
            f"{name} has {count:,} {kind.value}{'s' * (count > 1)}, learned {ways[kind]}"
            for (name, kind), count in counts.items()
        )
        setup.tally.remark("; ".join(files))


def with_passages(rows: Iterable[Row], setup: Setup) -> Iterator[Row]:
    """Adds columns such as `context` to each prompt, unless the job lists the prompt's columns."""
    for row in rows:
        passages = formats.passages(row)
        if not setup.job.data.text:
            yield replace(row, text=(*row.text, *passages))
            continue
        for cell in passages:
            setup.tally.remark(
                f"the column {quote(cell.column)} of {row.place.path.name} is not part of the "
                "prompt, since `text` under [data] does not list it"
            )
        yield row


def _is_asked_as_chat(row: Row, setup: Setup) -> bool:
    """A model is asked in the form that it was trained on."""
    form = Form(setup.facts["form"]) if "form" in setup.facts else None
    if kind_of(row) is Kind.CONVERSATION:
        if form is Form.PROMPTS:
            setup.tally.remark(
                "the model was trained on prompts without its chat template; "
                "--text asks it in that form"
            )
        return True
    if column_key(row.text[0].column) in formats.PROMPT_COLUMNS:
        return form.is_chat if form else suits_template(row, setup)
    return form is Form.PROMPTS_AS_CHAT
