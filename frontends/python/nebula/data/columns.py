"""Finds the columns that hold a task's text and label, and reads rows of them."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nebula.data.readers import read_table
from nebula.data.records import Cell, Place, Record, column_key, quote, quote_all
from nebula.errors import InputError
from nebula.job import Job

_BOOKKEEPING = re.compile(r"id|idx|index|uid|guid|.*[_ ]id|unnamed: \d+|__index_level_\d+__")


@dataclass(frozen=True)
class Columns:
    """The columns that play each part."""

    text: tuple[str, ...]
    label: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.text, self.label) if self.label else self.text

    def __str__(self) -> str:
        label = f" and label {quote(self.label)}" if self.label else ""
        return f"text {quote_all(self.text)}{label}"


@dataclass(frozen=True)
class Row:
    place: Place
    text: tuple[Cell, ...]
    label: Cell  # holds None where there is no label column
    prose: bool = False  # a line of a longer text, not a document of its own

    @property
    def has_label_column(self) -> bool:
        return bool(self.label.column)


class RowReader:
    """Reads files by the columns that the job names, or else by the first usual ones present."""

    def __init__(self, job: Job, usual: Sequence[Columns], *, labelled: bool = True) -> None:
        self._job = job
        self._labelled = labelled
        named = job.data
        self._choices = [
            Columns(
                tuple(named.text or choice.text),
                (named.label or choice.label) if labelled else None,
            )
            for choice in usual
            if not named.text or len(named.text) == len(choice.text)
        ]
        if not self._choices:
            counts = " or ".join(str(count) for count in sorted({len(c.text) for c in usual}))
            raise job.error("data.text", f"this task takes {counts} text column(s)")
        self._wanted = {column_key(name) for choice in self._choices for name in choice.names}
        self.found: dict[Path, Columns] = {}

    def rows(self, paths: Sequence[Path]) -> Iterator[Row]:
        for path in paths:
            table = read_table(path, self._job.data.encoding, self._wanted)
            columns = self.found[path] = self._choose(path, table.columns)
            keys = {name: column_key(name) for name in columns.names}
            empty = True
            for record in table.records:
                empty = False
                cells = [_cell(record, name, keys[name]) for name in columns.names]
                label = cells.pop() if columns.label else Cell(record.place, "", None)
                yield Row(record.place, tuple(cells), label, table.prose)
            if empty:
                raise InputError(f"{path}: the file has no rows")

    def _choose(self, path: Path, present: Sequence[str]) -> Columns:
        keys = {column_key(name) for name in present}
        named = self._job.data
        for name in named.text or ():
            self._require("data.text", name, path, present)
        if named.label and self._labelled:
            self._require("data.label", named.label, path, present)

        def fits(choice: Columns) -> bool:
            needed = {column_key(name) for name in choice.names}
            return len(needed) == len(choice.names) and needed <= keys

        # A usual name wins. Failing that, the only column left over must be the text.
        labels = {choice.label for choice in self._choices} | {named.label}
        taken = {column_key(label) for label in labels if label}
        left = [name for name in present if column_key(name) not in taken]
        left = [name for name in left if not _BOOKKEEPING.fullmatch(column_key(name))]
        only = [
            Columns((left[0],), choice.label)
            for choice in self._choices
            if len(left) == len(choice.text) == 1 and not named.text
        ]
        for choice in (*self._choices, *only):
            if fits(choice):
                return choice
        example = self._choices[-1]
        needed = "text and label" if example.label else "text"
        raise InputError(
            f"{path}: cannot tell which columns hold the {needed}; the file has "
            f"{quote_all(present)}. Name them under [data] in {self._job.path}, and check that "
            "the file has a header row"
        )

    def _require(self, key: str, name: str, path: Path, present: Sequence[str]) -> None:
        spellings = {column_key(column): column for column in present}
        if column_key(name) in spellings:
            return
        nearest = difflib.get_close_matches(column_key(name), spellings, n=1)
        hint = f"did you mean {quote(spellings[nearest[0]])}? " if nearest else ""
        raise self._job.error(
            key, f"{path} has no column {quote(name)}; {hint}its columns are {quote_all(present)}"
        )


def _cell(record: Record, name: str, key: str) -> Cell:
    if key not in record.fields:
        raise record.place.error(f"the record has no {quote(name)}; add it, or remove the record")
    return Cell(record.place, name, record.fields[key])
