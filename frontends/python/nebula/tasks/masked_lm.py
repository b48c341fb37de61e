"""Masked language modelling, with BERT's masking.

The masks that are drawn here serve evaluation. Training undoes them and draws new ones in every
step, among the `maskable` tokens; see passes/inputs/DrawMasks.cpp.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nebula.data.columns import Columns, Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import IGNORED, TensorLayout
from nebula.tasks import long_text, metrics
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

MASK_PROBABILITY = 0.15
_SUGGESTIONS = 5


class MaskedLm(Task):
    auto_class = "AutoModelForMaskedLM"
    usual_columns = tuple(Columns((name,), in_pieces=True) for name in TEXT_COLUMNS)
    options = frozenset({"mask_probability"})

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {**super().layouts(tokenizer), "maskable": TensorLayout("sequence")}

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        masker = _Masker(setup.tokenizer, setup.job.data.mask_probability or MASK_PROBABILITY)
        setup.facts["masking"] = masker.rule()
        for row, inputs in long_text.windows(rows, setup):
            if example := masker.mask(inputs):
                yield example
            else:
                setup.tally.count(Event.NO_LABELS, row.place)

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
        self._vocabulary = tokenizer.vocabulary_size
        self._probability = probability
        # Not the job's seed: runs that differ in seed are scored on the same masks.
        self._random = random.Random(0)

    def rule(self) -> dict[str, float]:
        """What the compiler reads in the manifest."""
        return {
            "probability": self._probability,
            "mask_id": self._mask,
            "vocabulary": self._vocabulary,
        }

    def mask(self, inputs: Inputs) -> Example | None:
        ids = list(inputs["input_ids"])
        maskable = [int(token not in self._special) for token in ids]
        words = [position for position, is_word in enumerate(maskable) if is_word]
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
        return Example({**inputs, "input_ids": ids, "labels": labels, "maskable": maskable})


def _mask(tokenizer: Tokenizer) -> int:
    if tokenizer.hf.mask_token_id is None:
        raise tokenizer.error("the tokenizer has no mask token; did you mean the task causal-lm?")
    return int(tokenizer.hf.mask_token_id)


def _texts(rows: Sequence[Row]) -> list[str]:
    return [row.text[0].text().strip() if row.prose else row.text[0].text() for row in rows]
