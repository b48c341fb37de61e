"""Any number of classes for a text or a pair, each judged by a logit of its own."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell, parse_number, quote
from nebula.data.tokenizer import Tokenizer
from nebula.data.writer import TensorLayout
from nebula.job import Job
from nebula.tasks import metrics
from nebula.tasks.own_loss import PREDICTIONS, Marks, Measure, OwnLoss, Tensors
from nebula.tasks.sentences import SentenceTask, columns_with
from nebula.tasks.task import Decoding, Example, Model, Scores, Setup

_SEPARATOR = re.compile(r"[,;|]")
_QUOTED = re.compile(r""" '([^']*)' | "([^"]*)" """, re.VERBOSE)


def listed(cell: Cell) -> list[Cell]:
    """The members of a list, be it JSON, printed by Python or NumPy, or parted by , ; or |."""
    if isinstance(value := cell.structure(), list):
        return [cell.holding(item) for item in value]
    if not isinstance(value, str):
        return [] if cell.is_empty() else [cell]
    text = value.strip()
    if text[:1] + text[-1:] in ("[]", "()", "{}"):
        quoted = ["".join(found) for found in _QUOTED.findall(text)]
        parts = quoted or text[1:-1].replace(",", " ").split()
    else:
        parts = _SEPARATOR.split(text)
    return [cell.holding(part.strip()) for part in parts if part.strip()]


class MultiLabel(SentenceTask, OwnLoss):
    usual_columns: Sequence[Columns] = columns_with(
        "labels", "label", "tags", "classes", "categories", "topics", "genres"
    )
    options = frozenset({"label", "label_names", "prefix"})

    def model_config(self, manifest: Manifest) -> dict[str, Any]:
        count = {
            "num_labels": next(iter(manifest.splits.values()))["tensors"]["labels"]["shape"][1]
        }
        return (
            super().model_config(manifest) | count | {"problem_type": "multi_label_classification"}
        )

    def graph_inputs(self, manifest: Manifest) -> dict[str, tuple[str, str | int]]:
        count = self.model_config(manifest)["num_labels"]
        return {**super().graph_inputs(manifest), "labels": ("batch", count)}

    def measure(self, job: Job, data: Manifest, folder: Path | None = None) -> Measure:
        def measure(model: Any, inputs: Tensors, marks: Marks) -> Tensors:
            from torch.nn.functional import softplus

            # A label is 0 for a class that the row lacks, and else that class's weight.
            weights = inputs["labels"]
            logits = self.logits(model, {n: it for n, it in inputs.items() if n != "labels"})
            losses = weights * softplus(-logits) + (weights == 0) * softplus(logits)
            misses = ((logits > 0) != (weights > 0)).float().sum(1)
            return {"loss": losses.mean(1), "accuracy": (misses == 0).float(), PREDICTIONS: logits}

        return measure

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {**super().layouts(tokenizer), "labels": TensorLayout(real=True)}

    def class_cells(self, row: Row) -> Sequence[Cell]:
        cells = listed(row.label)
        numbers = [parse_number(cell.text()) for cell in cells]
        if set(numbers) <= {0, 1} and len(set(numbers)) < len(numbers):
            raise row.label.error(
                f"holds {quote(row.label.value)}, which looks like a flag for each class; list "
                "the classes that the row has instead, by name or by number"
            )
        return cells

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for row, inputs in self._labelled(rows, setup):
            own = set(map(setup.classes.index, self.class_cells(row)))
            flags = [float(index in own) for index in range(len(setup.classes.names))]
            yield Example({**inputs, "labels": flags})

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        return metrics.multi_label_scores(data.tensor("eval", "labels") > 0, predictions > 0)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        for logits in model.logits(list(self._inputs(rows, setup))):
            chances = np.exp(-np.logaddexp(0, -logits))
            scores = dict(zip(setup.classes.names, chances.tolist(), strict=True))
            yield {"labels": [name for name in scores if scores[name] > 0.5], "scores": scores}
