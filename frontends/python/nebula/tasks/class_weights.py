"""`data.class_weights`: how much a label of each class counts in the training loss."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nebula.data.columns import Row
from nebula.data.records import quote, quote_all
from nebula.data.writer import IGNORED, TensorLayout
from nebula.tasks import featurizer_of, screening
from nebula.tasks.task import Example, Setup

_KEY = "data.class_weights"


def choose(rows: Iterable[Row], setup: Setup) -> list[float] | None:
    """One for each class, if the job asks for any."""
    job, names = setup.job, setup.classes.names
    given = job.data.task_keys.get("class_weights")
    if given is None:
        return None
    if given == "balanced":
        return _balanced(rows, setup)
    if not isinstance(given, dict) or not all(
        type(weight) in (int, float) and 0 < weight < math.inf for weight in given.values()
    ):
        raise job.error(
            _KEY, 'class_weights is "balanced", or numbers above 0 by class, as in { spam = 5 }'
        )
    weights = [1.0] * len(names)
    for name, weight in given.items():
        if (index := setup.classes.find(name)) is None:
            raise job.error(
                _KEY, f"there is no class {quote(name)}; the classes are {quote_all(names)}"
            )
        weights[index] = float(weight)
    return weights


def apply(
    weights: Sequence[float], layouts: Mapping[str, TensorLayout], examples: Iterable[Example]
) -> tuple[dict[str, TensorLayout], Iterator[Example]]:
    """Where labels are flags, one for each class, the weight takes the place of a flag's 1."""
    are_flags = layouts["labels"].real
    name = "labels" if are_flags else "label_weights"

    def weighted(example: Example) -> Example:
        labels = np.atleast_1d(example.tensors["labels"])
        if are_flags:
            values = (labels * weights).tolist()
        else:
            values = [0.0 if label == IGNORED else weights[label] for label in labels]
        return replace(example, tensors={**example.tensors, name: values})

    layout = TensorLayout(layouts["labels"].axis, real=True)
    return {**layouts, name: layout}, map(weighted, examples)


def _balanced(rows: Iterable[Row], setup: Setup) -> list[float]:
    """As in scikit-learn. With several labels a row, each class is balanced against its absence."""
    task, classes = featurizer_of(setup.job), setup.classes
    counts, total = Counter[int](), 0
    for row in screening.learnable(rows, setup):
        total += 1
        cells = (cell for cell in task.class_cells(row) if not classes.is_unlabelled(cell))
        counts.update(map(classes.index, cells))
    are_flags = task.layouts_for(setup)["labels"].real

    def weight(count: int) -> float:
        return max(total - count, 1) / count if are_flags else counts.total() / len(counts) / count

    return [
        weight(counts[index]) if index in counts else 1.0 for index in range(len(classes.names))
    ]
