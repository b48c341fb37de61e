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
from nebula.data.tokenizer import Inputs
from nebula.data.writer import IGNORED
from nebula.tasks import metrics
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
                tags = [setup.classes.index(cell) for cell in row.label.items()]
                if len(tags) != len(words):
                    raise row.label.error(
                        f"has {len(tags)} tags for {len(words)} words; give each word one tag"
                    )
                if len(windows) > 1:
                    setup.tally.count(Event.WINDOWED, row.place)
                labelled = [w for w in windows if any(word is not None for word in w[1])]
                if not labelled:
                    setup.tally.count(Event.NO_LABELS, row.place)
                for number, (inputs, starts) in enumerate(labelled):
                    labels = [IGNORED if word is None else tags[word] for word in starts]
                    yield Example({**inputs, "labels": labels}, {"continues": number > 0})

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
        windows = _windows(sentences, setup)
        logits = model.logits([inputs for inputs, _ in itertools.chain(*windows)])
        for words, parts in zip(sentences, windows, strict=True):
            tags: list[str | None] = [None] * len(words)
            for _, starts in parts:
                for word, best in zip(starts, next(logits).argmax(-1), strict=False):
                    if word is not None:
                        tags[word] = setup.classes.names[best]
            yield {"tokens": words, "tags": tags}


def _words(row: Row) -> list[str]:
    return [cell.text() for cell in row.text[0].items()]


def _windows(sentences: Sequence[list[str]], setup: Setup) -> list[list[_Window]]:
    """Tokenizes the words joined by spaces, as the trained model will meet them in a text."""
    encoded = setup.tokenizer.tokens([" ".join(words) for words in sentences])
    result = []
    for words, tokens in zip(sentences, encoded, strict=True):
        ends = list(itertools.accumulate(len(word) + 1 for word in words))
        windows, last_word = [], -1
        for window in tokens.windows(0, setup.max_length):
            starts: list[int | None] = [None] * len(window)
            for position in window.positions(0):
                # By its last character, since a token may begin with the space before its word.
                word = bisect.bisect_left(ends, window.offsets[position][1])
                if last_word < word < len(words):
                    starts[position] = last_word = word
            windows.append((window.inputs, starts))
        result.append(windows)
    return result
