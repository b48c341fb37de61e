"""A tag for each word, as in named-entity recognition. A word's first token carries its tag."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokens
from nebula.data.writer import IGNORED
from nebula.tasks import long_text, metrics
from nebula.tasks.task import Decoding, Example, Model, Scores, Setup, Task, batches

# A row's inputs, and for each token the word that it begins, if any.
_Window = tuple[Inputs, list[int | None]]


class TokenClassification(Task):
    auto_class = "AutoModelForTokenClassification"
    usual_columns = tuple(
        Columns((text,), label)
        for label in ("ner_tags", "tags", "labels", "label", "pos_tags")
        for text in ("tokens", "words", "text", "sentence")
    )
    options = frozenset({"label", "label_names"})

    def class_cells(self, row: Row) -> Sequence[Cell]:
        return row.label.items()

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for batch in batches(rows):
            sentences = [_words(row) for row in batch]
            for row, words, windows in zip(
                batch, sentences, _windows(sentences, setup), strict=True
            ):
                tags = [_tag(cell, setup) for cell in row.label.items()]
                with setup.tally.broken.catching():
                    if len(tags) != len(words):
                        raise row.label.error(
                            f"has {len(tags)} tags for {len(words)} words; give each word one tag"
                        )
                    yield from _examples(row, tags, windows, setup)

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        names = data.label_names or ()
        if not metrics.marks_entities(names):
            return {}
        true: list[list[str]] = []
        said: list[list[str]] = []
        rows = zip(data.tensor("eval", "labels"), predictions, data.references(), strict=True)
        for labels, predicted, reference in rows:
            (tagged,) = (labels.astype(int) != IGNORED).nonzero()
            for sentences, values in ((true, labels), (said, predicted)):
                if not reference["continues"]:
                    sentences.append([])
                sentences[-1] += [names[value] for value in values[tagged]]
        return metrics.entity_scores(true, said)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        sentences = [_words(row) for row in rows]
        windows = [list(parts) for parts in _windows(sentences, setup)]
        logits = model.logits([inputs for inputs, _ in itertools.chain(*windows)])
        for words, parts in zip(sentences, windows, strict=True):
            tags: list[str | None] = [None] * len(words)
            for _, starts in parts:
                for word, best in zip(starts, next(logits).argmax(-1), strict=False):
                    if word is not None:
                        tags[word] = setup.classes.names[best]
            yield {"tokens": words, "tags": tags}


def _examples(
    row: Row, tags: Sequence[int], windows: Iterable[_Window], setup: Setup
) -> Iterator[Example]:
    if IGNORED in tags:
        setup.tally.count(Event.UNLABELLED_WORDS, row.place)
    placed, continues = 0, False
    for number, (inputs, starts) in enumerate(windows):
        if number == 1:
            setup.tally.count(Event.WINDOWED, row.place)
        placed += len(starts) - starts.count(None)
        labels = [IGNORED if word is None else tags[word] for word in starts]
        if set(labels) != {IGNORED}:
            yield Example({**inputs, "labels": labels}, {"continues": continues})
            continues = True
    if not continues:
        setup.tally.count(Event.NO_LABELS, row.place)
    elif placed < len(tags):
        setup.tally.count(Event.EMPTY_WORDS, row.place)


def _tag(cell: Cell, setup: Setup) -> int:
    return IGNORED if setup.classes.is_unlabelled(cell) else setup.classes.index(cell)


def _words(row: Row) -> list[str]:
    return [cell.text() for cell in row.text[0].items()]


def _windows(sentences: Sequence[list[str]], setup: Setup) -> Iterator[Iterator[_Window]]:
    """Tokenizes the words joined by spaces, as the trained model will meet them in a text."""
    texts = [" ".join(words) for words in sentences]
    encoded = setup.tokenizer.tokens(list(map(long_text.stand_in, texts)))
    for words, text, tokens in zip(sentences, texts, encoded, strict=True):
        yield _with_starts(long_text.slide(tokens, 0, text, setup), words)


def _with_starts(windows: Iterable[Tokens], words: Sequence[str]) -> Iterator[_Window]:
    ends = list(itertools.accumulate(len(word) + 1 for word in words))
    last_word = -1
    for window in windows:
        starts: list[int | None] = [None] * len(window)
        for position in window.positions(0):
            # By its last character, since a token may begin with the space before its word.
            word = bisect.bisect_left(ends, window.offsets[position][1])
            if last_word < word < len(words):
                starts[position] = last_word = word
        yield window.inputs, starts
