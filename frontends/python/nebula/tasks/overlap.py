"""Finds the evaluation rows that the training files hold too, which would flatter the scores."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nebula.data.columns import Row
from nebula.data.records import texts_in
from nebula.data.tally import Tally

_FEWEST_COPIES = 10  # fewer may be chance, even where no training row repeats
_SHORTEST_LINE = 40  # characters; in a running text, shorter lines are headings and the like


class Overlap:
    """Short texts recur in any data set. Rows were copied if far more recur than that explains."""

    def __init__(self, training: Iterable[Row], evaluation: Iterable[Row]) -> None:
        trained, scored = _hashes(training), _hashes(evaluation)
        is_shared = np.isin(scored, trained)
        self._shared = set(scored[is_shared].tolist())
        self._count, self._total = int(is_shared.sum()), len(scored)
        # By Good and Turing, new rows recur as often as training rows repeat each other.
        _, repeats = np.unique(trained, return_counts=True)
        by_chance = self._total * repeats[repeats > 1].sum() / max(1, len(trained))
        # Twice that is still chance, or half the way to all rows where they repeat a lot.
        self._excess = self._count - min(2 * by_chance, (self._total + by_chance) / 2)
        # A job that scores on most of its training rows means to.
        is_small_part = 2 * np.isin(trained, scored).sum() <= len(trained)
        self.is_mendable = bool(self._excess >= _FEWEST_COPIES and is_small_part)

    def is_shared(self, row: Row) -> bool:
        return _hash(row) in self._shared

    def report(self, tally: Tally) -> None:
        """For where the rows stay."""
        if self._excess > 0 or 2 * self._count > self._total:
            tally.remark(
                f"{self._count:,} of the {self._total:,} evaluation rows are training rows too, "
                "which flatters the scores"
            )


def _hashes(rows: Iterable[Row]) -> NDArray[np.int64]:
    return np.fromiter((found for found in map(_hash, rows) if found is not None), np.int64)


def _hash(row: Row) -> int | None:
    """The same whichever format holds the row."""
    if row.text[0].is_empty() or (row.prose and len(row.text[0].value.strip()) < _SHORTEST_LINE):
        return None
    values = (cell.structure() for cell in (*row.text, row.label) if not cell.is_empty())
    texts = (" ".join(texts_in(value)) or str(value) for value in values)
    return hash(tuple(text.strip().removesuffix(".0") for text in texts))
