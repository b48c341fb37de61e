"""Decides which of a job's rows are trained on, and which are kept for evaluation."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nebula import cache
from nebula.data.columns import Row, RowReader
from nebula.data.records import quote_all
from nebula.data.tally import Event, Tally
from nebula.errors import InputError
from nebula.job import Job
from nebula.tasks import featurizer_of
from nebula.tasks.task import Task


class Splits:
    """Reads the files anew for each pass over a split, so that memory does not grow with them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._task = featurizer_of(job)
        self.reader = RowReader(job, self._task.usual_columns)
        self._counts: dict[Path, int] = {}
        self._running_texts: set[Path] = set()
        if self._task.is_paired and job.data.skip_broken_rows:
            raise job.error(
                "data.skip_broken_rows",
                "the rows of the two languages pair by number, so none can be left out",
            )

    def source(self, split: str) -> str:
        """The key of [data] that names a split's files."""
        return "train" if self._job.data.eval_fraction else split

    def files(self, split: str) -> Sequence[Path]:
        return self._job.data.eval if self.source(split) == "eval" else self._training_files

    def remark_on_files(self, tally: Tally) -> None:
        if apart := [path.name for path in self._job.data.train if path not in self.files("train")]:
            if self._job.data.eval_fraction:
                tally.remark(f"{quote_all(apart)} is a copy of another file, and left out")
            else:
                tally.remark(f"{quote_all(apart)} is kept for evaluation, and not trained on")

    def all_rows(self, split: str) -> Iterator[Row]:
        """The rows of a split's files, with those that eval_fraction gives to the other split."""
        for path in self.files(split):
            rows, count = self.reader.rows([path]), 0
            for row in _without_gaps(rows) if self._task.is_paired else rows:
                count += 1
                yield row
            self._counts[path] = count
            if row.prose and isinstance(self._task, Task) and self._task.declared.shifts_labels:
                self._running_texts.add(path)

    def count(self, split: str) -> int:
        """How many `all_rows` gives."""
        if not self._counts.keys() >= set(self.files(split)):
            for _ in self.all_rows(split):
                pass
        return sum(self._counts[path] for path in self.files(split))

    def memberships(self, split: str) -> Iterator[tuple[Row, bool]]:
        """Each of `all_rows`, and whether it is the split's own."""
        if not self._job.data.eval_fraction:
            return ((row, True) for row in self.all_rows(split))
        self.count(split)
        own = (is_held == (split == "eval") for is_held in self._held_out())
        return zip(self.all_rows(split), own, strict=True)

    def own_rows(self, split: str) -> Iterator[Row]:
        yield from (row for row, is_own in self.memberships(split) if is_own)

    def trained_on(self) -> dict[Path, list[bool]]:
        """Says of each row of each training file whether it is not held out."""
        self.count("train")
        held = self._held_out() if self._job.data.eval_fraction else itertools.repeat(False)
        return {
            path: [not is_held for is_held in itertools.islice(held, self._counts[path])]
            for path in self.files("train")
        }

    def check_columns_agree(self) -> None:
        """Of the files read so far. A model of pairs cannot learn or be scored on single texts."""
        (first, usual), *others = self.reader.found.items()
        for path, columns in others:
            if len(columns.text) != len(usual.text):
                raise InputError(
                    f"{path}: this has {columns}, but {first} has {usual}; "
                    "give all files the same columns, or name them under [data]"
                )

    def count_broken(self, split: str, tally: Tally) -> None:
        """Those that the readers left out, and those that the task then found unusable."""
        for path in self.files(split):
            places = tally.broken.places(path)
            tally.broken.check_share(path, self._counts[path] - len(places))
            if self.source(split) == split:
                places += self.reader.broken.places(path)
            for place in sorted(places, key=lambda place: place.number):
                tally.count(Event.BROKEN, place)

    @cached_property
    def _training_files(self) -> Sequence[Path]:
        """Without the evaluation files or copies of them, which a pattern easily takes in.

        A job that names no others means to score on what it trains on. With eval_fraction, a copy
        of any file would put the held-out rows back.
        """
        train, evaluation = self._job.data.train, self._job.data.eval
        if len(train) > 1 and self._job.data.eval_fraction and not self._task.is_paired:
            firsts: dict[str, Path] = {}
            for path in train:
                firsts.setdefault(cache.file_digest(path), path)
            return list(firsts.values())
        if len(train) == 1 or not evaluation:
            return train
        digests = set(map(cache.file_digest, evaluation))
        return [path for path in train if cache.file_digest(path) not in digests] or train

    def _held_out(self) -> Iterator[bool]:
        """Says of each row in turn whether eval_fraction takes it.

        Lines drawn from all over a running text would be joined to a text that nobody wrote, and
        leave holes in the rest. So such a file gives its end.
        """
        files, fraction = self.files("train"), self._job.data.eval_fraction or 0
        total = self.count("train")
        wanted = min(max(1, round(total * fraction)), total - 1)
        lines = sum(self._counts[path] for path in files if path in self._running_texts)
        drawn = _draw(total - lines, wanted - lines * wanted // total)
        before = 0
        for path in files:
            count = self._counts[path]
            if path in self._running_texts:
                taken = (before + count) * wanted // total - before * wanted // total
                before += count
                yield from (line >= count - taken for line in range(count))
            else:
                yield from (next(drawn) for _ in range(count))


def _draw(rows: int, wanted: int) -> Iterator[bool]:
    """Knuth's Algorithm S. It ignores the job's seed, so all runs are scored on the same rows."""
    generator = random.Random(0)
    for left in range(rows, 0, -1):
        taken = generator.random() * left < wanted
        wanted -= taken
        yield taken


def _without_gaps(rows: Iterable[Row]) -> Iterator[Row]:
    """Leaving a row out of one side of a parallel text would pair all later ones wrongly."""
    advice = "and the rows of the two languages pair by number; fill it, or remove it from both"
    for line, row in enumerate(rows, 1):
        if row.prose and row.place.number > line:
            raise replace(row.place, number=line).error(f"the line is empty, {advice}")
        if row.text[0].is_empty():
            raise row.text[0].error(f"is empty, {advice}")
        yield row
