"""Finds the columns that hold a task's text and label, and reads rows of them."""

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nebula.data.readers import read_table
from nebula.data.records import Cell, Place, Record, column_key, parse_number, quote, quote_all
from nebula.errors import InputError
from nebula.job import Job

_BOOKKEEPING = re.compile(r"id|idx|index|uid|guid|.*[_ ]id|unnamed: \d+|__index_level_\d+__")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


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
            yield from self._file_rows(path)

    def _file_rows(self, path: Path) -> Iterator[Row]:
        table = read_table(path, self._job.data.encoding, self._wanted)
        if (first := next(table.records, None)) is None:
            raise InputError(f"{path}: the file has no rows")
        columns = self.found[path] = self._choose(table.columns, first)
        keys = {name: column_key(name) for name in columns.names}
        for record in itertools.chain([first], table.records):
            cells = [_cell(record, name, keys[name]) for name in columns.names]
            label = cells.pop() if columns.label else Cell(record.place, "", None)
            row = Row(record.place, tuple(cells), label, table.prose)
            yield row
        if _TOTAL.fullmatch(str(row.text[0].value)) and _is_number(row.label.value):
            raise row.place.error("the last row is a total of those above; remove it")

    def _choose(self, present: Sequence[str], first: Record) -> Columns:
        path, named = first.place.path, self._job.data
        for name in named.text or ():
            self._require("data.text", name, path, present)
        if named.label and self._labelled:
            self._require("data.label", named.label, path, present)
        keys = {column_key(name) for name in present}
        for choice in (*self._choices, *self._by_elimination(present, first)):
            needed = {column_key(name) for name in choice.names}
            if len(needed) == len(choice.names) and needed <= keys:
                return choice
        parts = "text and label" if self._choices[-1].label else "text"
        raise InputError(
            f"{path}: cannot tell which columns hold the {parts}; the file has "
            f"{quote_all(present)}. Name them under [data] in {self._job.path}, and check that "
            "the file has a header row"
        )

    def _by_elimination(self, present: Sequence[str], first: Record) -> list[Columns]:
        """If one column is neither a label, an id nor a number, it must be the text."""
        labels = {column_key(choice.label) for choice in self._choices if choice.label}
        left = [
            name
            for name in present
            if (key := column_key(name)) not in labels
            and not _BOOKKEEPING.fullmatch(key)
            and not _is_number(first.fields.get(key))
        ]
        if len(left) != 1 or self._job.data.text:
            return []
        return [Columns((left[0],), c.label) for c in self._choices if len(c.text) == 1]

    def _require(self, key: str, name: str, path: Path, present: Sequence[str]) -> None:
        spellings = {column_key(column): column for column in present}
        if column_key(name) in spellings:
            return
        nearest = difflib.get_close_matches(column_key(name), spellings, n=1)
        hint = f"did you mean {quote(spellings[nearest[0]])}? " if nearest else ""
        raise self._job.error(
            key, f"{path} has no column {quote(name)}; {hint}its columns are {quote_all(present)}"
        )


def _is_number(value: object) -> bool:
    return parse_number(str(value)) is not None


def _cell(record: Record, name: str, key: str) -> Cell:
    if key not in record.fields:
        raise record.place.error(f"the record has no {quote(name)}; add it, or remove the record")
    return Cell(record.place, name, record.fields[key])
