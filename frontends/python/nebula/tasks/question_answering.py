"""Extractive question answering: the answer is a span of the passage.

A long passage becomes several rows whose windows overlap. A row's two labels are the positions of
the answer's first and last token, or both 0 if the window does not hold the whole answer.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell, parse_number, quote
from nebula.data.tally import Event
from nebula.data.tokenizer import Tokenizer, Tokens
from nebula.data.writer import TensorLayout
from nebula.tasks import long_text, metrics
from nebula.tasks.task import Decoding, Example, Model, Scores, Setup, Task, batches

# BERT's values for SQuAD, which the field has kept.
_MAX_QUESTION_TOKENS = 64
_MAX_ANSWER_TOKENS = 30
# Low enough to vanish in a softmax, but no lower: these logits may cross a link as int8, where a
# block's largest magnitude sets the precision of the real logits beside it.
_PADDING_LOGIT = -30.0
_QUESTION, _PASSAGE = 0, 1


@dataclass(frozen=True)
class _Span:
    score: float  # the start and end logits, summed
    start: int  # in characters
    end: int


class QuestionAnswering(Task):
    auto_class = "AutoModelForQuestionAnswering"
    usual_columns = tuple(
        Columns(("question", passage), label)
        for label in ("answers", "answer", "answer_text")
        for passage in ("context", "passage", "paragraph", "text")
    )
    options = frozenset({"label"})
    default_length = 384

    def _logits(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        """[batch, 2, sequence]: the classes of this softmax are positions.

        Padding is masked out of it. Otherwise a row's loss would depend on its bucket's length.
        """
        import torch

        logits = torch.stack([outputs.start_logits, outputs.end_logits], dim=1)
        return logits.masked_fill(inputs["attention_mask"].unsqueeze(1) == 0, _PADDING_LOGIT)

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {**super().layouts(tokenizer), "labels": TensorLayout()}

    def is_empty(self, row: Row) -> bool:
        return any(cell.is_empty() for cell in row.text)

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for batch in batches(rows):
            for row, windows in zip(batch, _windows(batch, setup), strict=True):
                with setup.tally.broken.catching():
                    yield from _examples(row, windows, setup)

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        windows = data.references()
        firsts = [row for row, window in enumerate(windows) if "passage" in window]
        may_abstain = any(not windows[row]["answers"] for row in firsts)
        scores = []
        for first, end in itertools.pairwise([*firsts, len(windows)]):
            span, no_answer = _best_span(windows[first:end], predictions[first:end])
            abstains = may_abstain and no_answer > span.score
            answer = "" if abstains else windows[first]["passage"][span.start : span.end]
            scores.append(metrics.answer_scores(answer, windows[first]["answers"]))
        exact_match, f1 = np.mean(scores, axis=0)
        return {"exact_match": float(exact_match), "f1": float(f1)}

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        windows = [list(parts) for parts in _windows(rows, setup)]
        logits = model.logits([window.inputs for window in itertools.chain(*windows)])
        for row, parts in zip(rows, windows, strict=True):
            references = [_reference(window) for window in parts]
            span, no_answer = _best_span(references, [next(logits) for _ in parts])
            answer = row.text[_PASSAGE].text()[span.start : span.end]
            margin = span.score - no_answer if answer else None
            yield {"answer": answer, "start": span.start, "end": span.end, "margin": margin}


def _examples(row: Row, windows: Iterable[Tokens], setup: Setup) -> Iterator[Example]:
    passage, answers = row.text[_PASSAGE].text(), _answers(row)
    span = _locate(row.label, passage, *answers[0]) if answers else None
    question = {"passage": passage, "answers": [text for text, _ in answers]}
    is_found = False
    for number, window in enumerate(windows):
        if number == 1:
            setup.tally.count(Event.WINDOWED, row.place)
        labels = _labels(window, span)
        is_found |= any(labels)
        reference = _reference(window) | (question if number == 0 else {})
        yield Example({**window.inputs, "labels": labels}, reference)
    if span and not is_found:
        setup.tally.count(Event.ANSWER_SPLIT, row.place)


def _windows(rows: Sequence[Row], setup: Setup) -> Iterator[Iterator[Tokens]]:
    length = setup.max_length
    if (stride := setup.job.task_key("data.stride")) is None:
        stride = length // 3
    if stride >= length:
        raise setup.job.error(
            "data.stride",
            f"stride is the overlap of two windows, so it must be under max_length ({length})",
        )
    question_limit = min(_MAX_QUESTION_TOKENS, (length - setup.tokenizer.special_count(2)) // 2)
    questions = [row.text[_QUESTION].text().strip()[: long_text.STRETCH] for row in rows]
    passages = [row.text[_PASSAGE].text() for row in rows]
    encoded = setup.tokenizer.tokens(questions, list(map(long_text.stand_in, passages)))
    for row, passage, tokens in zip(rows, passages, encoded, strict=True):
        if excess := set(tokens.positions(_QUESTION)[question_limit:]):
            tokens = tokens.select([i for i in range(len(tokens)) if i not in excess])
            setup.tally.count(Event.QUESTION_TRUNCATED, row.place)
        yield long_text.slide(tokens, _PASSAGE, passage, setup, stride)


def _answers(row: Row) -> list[tuple[str, float | None]]:
    """Text and start of each answer, from SQuAD's form, that of `datasets`, or a plain text."""
    cell = row.label
    is_plain = isinstance(cell.value, str) and cell.value.strip() in row.text[_PASSAGE].text()
    value = cell.value if is_plain and cell.value.strip() != "[]" else cell.structure()
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start")
        pairs = itertools.zip_longest(value["text"], starts if isinstance(starts, list) else ())
        value = [{"text": text, "answer_start": start} for text, start in pairs]
    answers = []
    for item in value if isinstance(value, list) else [value]:
        is_object = isinstance(item, dict) and "text" in item
        fields = item if is_object else {**row.fields, "text": item}
        if (text := cell.holding(fields["text"]).text()).strip():
            answers.append((text, parse_number(str(fields.get("answer_start")))))
    return answers


def _locate(cell: Cell, passage: str, text: str, start: float | None) -> tuple[int, int]:
    """The answer's characters, without surrounding spaces.

    Starts are often a little off, as after line ends were converted, so the nearest match counts.
    Without a start, the first match that is not part of a longer word does.
    """
    answer = text.strip()
    matches = [found.start() for found in re.finditer(f"(?={re.escape(answer)})", passage)]
    if not matches:
        raise cell.error(
            f"has the answer {quote(text)}, which is not in the passage; copy it letter for letter"
        )
    if start is not None:
        first = min(matches, key=lambda match: abs(match - start - text.find(answer)))
    else:
        whole = re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", passage)
        first = whole.start() if whole else matches[0]
    return first, first + len(answer)


def _labels(window: Tokens, span: tuple[int, int] | None) -> list[int]:
    inside, offsets = window.positions(_PASSAGE), window.offsets
    if span and inside and offsets[inside[0]][0] <= span[0] and span[1] <= offsets[inside[-1]][1]:
        covered = [i for i in inside if offsets[i][1] > span[0] and offsets[i][0] < span[1]]
        if covered:
            return [covered[0], covered[-1]]
    return [0, 0]


def _reference(window: Tokens) -> dict[str, Any]:
    inside = window.positions(_PASSAGE)
    return {"first": min(inside, default=0), "offsets": [window.offsets[i] for i in inside]}


def _best_span(windows: Sequence[Mapping[str, Any]], logits: Iterable[Any]) -> tuple[_Span, float]:
    """The likeliest span of all of a question's windows, and the score of giving no answer."""
    best, no_answer = _Span(-np.inf, 0, 0), np.inf
    for window, (starts, ends) in zip(windows, logits, strict=True):
        no_answer = min(no_answer, float(starts[0] + ends[0]))
        offsets = window["offsets"]
        if not offsets:
            continue
        inside = slice(window["first"], window["first"] + len(offsets))
        positions = np.arange(len(offsets))
        extent = positions - positions[:, None]
        allowed = (extent >= 0) & (extent < _MAX_ANSWER_TOKENS)
        scores = np.where(allowed, starts[inside, None] + ends[inside], -np.inf)
        first, last = divmod(int(scores.argmax()), len(offsets))
        if scores[first, last] > best.score:
            best = _Span(float(scores[first, last]), offsets[first][0], offsets[last][1])
    return best, no_answer
