"""Masked language modelling, with BERT's masking drawn once, when the data is prepared."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nebula.data.columns import Columns, Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Tokenizer, Tokens
from nebula.data.writer import IGNORED
from nebula.tasks import metrics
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

MASK_PROBABILITY = 0.15
_SUGGESTIONS = 5


class MaskedLm(Task):
    auto_class = "AutoModelForMaskedLM"
    usual_columns = tuple(Columns((name,)) for name in TEXT_COLUMNS)
    options = frozenset({"mask_probability"})

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        masker = _Masker(setup.tokenizer, setup.job.data.mask_probability or MASK_PROBABILITY)
        for batch in batches(rows):
            for row, tokens in zip(batch, setup.tokenizer.tokens(_texts(batch)), strict=True):
                if len(tokens) > setup.max_length:
                    setup.tally.count(Event.WINDOWED, row.place)
                examples = [masker.mask(window) for window in tokens.windows(0, setup.max_length)]
                if not any(examples):
                    setup.tally.count(Event.NO_LABELS, row.place)
                yield from filter(None, examples)

    def loss_scores(self, loss: float) -> Scores:
        return perplexity(loss)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        tokenizer = setup.tokenizer
        encoded = [inputs for inputs, _ in tokenizer.encode([_texts(rows)], setup.max_length)]
        for row, inputs, logits in zip(rows, encoded, model.logits(encoded), strict=True):
            masks = [i for i, token in enumerate(inputs["input_ids"]) if token == _mask(tokenizer)]
            if not masks:
                raise row.place.error(f"write {tokenizer.hf.mask_token} where a word is to go")
            yield {
                "masks": [
                    [
                        {"token": tokenizer.decode([token]).strip(), "score": float(scores[token])}
                        for token in (-scores).argsort()[:_SUGGESTIONS].tolist()
                    ]
                    for scores in metrics.softmax(logits[masks])
                ]
            }


class _Masker:
    """Of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""

    def __init__(self, tokenizer: Tokenizer, probability: float) -> None:
        self._mask = _mask(tokenizer)
        self._special = set(tokenizer.hf.all_special_ids)
        self._vocabulary = len(tokenizer.hf)
        self._probability = probability
        # Not the job's seed: runs that differ in seed are scored on the same masks.
        self._random = random.Random(0)

    def mask(self, tokens: Tokens) -> Example | None:
        ids = list(tokens.inputs["input_ids"])
        words = [position for position, token in enumerate(ids) if token not in self._special]
        if not words:
            return None
        labels = [IGNORED] * len(ids)
        count = max(1, int(len(words) * self._probability + self._random.random()))
        for position in self._random.sample(words, count):
            labels[position] = ids[position]
            draw = self._random.random()
            if draw < 0.8:
                ids[position] = self._mask
            elif draw < 0.9:
                ids[position] = self._random.randrange(self._vocabulary)
        return Example({**tokens.inputs, "input_ids": ids, "labels": labels})


def _mask(tokenizer: Tokenizer) -> int:
    if tokenizer.hf.mask_token_id is None:
        raise tokenizer.error("the tokenizer has no mask token; did you mean the task causal-lm?")
    return int(tokenizer.hf.mask_token_id)


def _texts(rows: Sequence[Row]) -> list[str]:
    return [row.text[0].text().strip() if row.prose else row.text[0].text() for row in rows]
