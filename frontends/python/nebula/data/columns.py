"""Finds the columns that hold a task's text and label, and reads rows of them."""

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nebula.data.broken_rows import BrokenRows
from nebula.data.readers import read_table
from nebula.data.records import Cell, Place, Record, column_key, parse_number, quote, quote_all
from nebula.errors import InputError
from nebula.job import Job

# By these names, a column holds something that the label depends on.
INPUT_COLUMNS = frozenset(
    {"aspect", "aspect_term", "choices", "claim", "context", "entity", "evidence", "hypothesis"}
    | {"input", "instruction", "options", "passage", "premise", "query", "question", "target"}
)
_BOOKKEEPING = re.compile(r"id|idx|index|uid|guid|.*[_ ]id|unnamed: \d+|__index_level_\d+__")
_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """The columns that play each part."""

    text: tuple[str, ...]
    label: str | None = None
    # A record may lack the second text, as Alpaca's may lack `input`.
    second_optional: bool = field(default=False, compare=False)
    # The task takes a long line of plain text as several rows, which share their place.
    in_pieces: bool = field(default=False, compare=False)
    # A record with nothing in these may have other usual columns, as when files were joined.
    mixes: bool = field(default=False, compare=False)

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
    fields: Mapping[str, Any] = field(default_factory=dict)  # the whole record, by `column_key`

    @property
    def has_label_column(self) -> bool:
        return bool(self.label.column)

    def cell(self, name: str) -> Cell:
        """Any other column of the record. Holds None where the record has none."""
        return Cell(self.place, name, self.fields.get(column_key(name)))


class RowReader:
    """Reads files by the columns that the job names, or else by the first usual ones present."""

    def __init__(self, job: Job, usual: Sequence[Columns], *, labelled: bool = True) -> None:
        self._job = job
        self._labelled = labelled
        named = job.data
        self._choices = [
            replace(
                choice,
                text=tuple(named.text or choice.text),
                label=(named.label or choice.label) if labelled else None,
                in_pieces=choice.in_pieces and labelled,
            )
            for choice in sorted(usual, key=lambda usual: _keys(usual.text) != _keys(named.text))
            if not named.text or len(named.text) == len(choice.text)
        ]
        if not self._choices:
            counts = " or ".join(str(count) for count in sorted({len(c.text) for c in usual}))
            raise job.error("data.text", f"this task takes {counts} text column(s)")
        self._wanted = {column_key(name) for choice in self._choices for name in choice.names}
        self.found: dict[Path, Columns] = {}
        # Predictions are matched to their rows by position, so none may be left out there.
        self.broken = BrokenRows(skips=labelled and bool(named.skip_broken_rows))

    def rows(self, paths: Sequence[Path]) -> Iterator[Row]:
        for path in paths:
            yield from self._file_rows(path)

    def _file_rows(self, path: Path) -> Iterator[Row]:
        table = read_table(path, self._job.data.encoding, self._wanted, self.broken)
        if (first := next(table.records, None)) is None:
            self.broken.check_share(path, 0)
            raise InputError(f"{path}: the file has no rows")
        chosen = self.found[path] = self._choose(table.columns, first)
        records: Iterable[Record] = itertools.chain([first], table.records)
        if table.prose and not chosen.in_pieces:
            records = _whole_lines(records)
        count = 0
        for record in records:
            columns = self._of_record(record, chosen) if chosen.mixes else chosen
            optional = columns.text[1:] if columns.second_optional else ()
            needed = (name for name in columns.names if name not in optional)
            if absent := [name for name in needed if column_key(name) not in record.fields]:
                fault = f"the record has no {quote(absent[0])}; add it, or remove the record"
                self.broken.meet(record.place, fault)
                continue
            count += 1
            cells = [record.cell(name) for name in columns.names]
            label = cells.pop() if columns.label else Cell(record.place, "", None)
            row = Row(record.place, tuple(cells), label, table.prose, record.fields)
            yield row
        self.broken.check_share(path, count)
        if _TOTAL.fullmatch(str(row.text[0].value)) and _is_number(row.label.value):
            raise row.place.error("the last row is a total of those above; remove it")

    def _of_record(self, record: Record, chosen: Columns) -> Columns:
        def is_filled(name: str | None) -> bool:
            return name is None or not record.cell(name).is_empty()

        if any(map(is_filled, chosen.names)):
            return chosen
        others = (c for c in self._choices if is_filled(c.text[0]) and is_filled(c.label))
        return next(others, chosen)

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
        found = [replace(c, text=(left[0],)) for c in self._choices if len(c.text) == 1]
        return sorted(found, key=lambda columns: not columns.label)

    def _require(self, key: str, name: str, path: Path, present: Sequence[str]) -> None:
        spellings = {column_key(column): column for column in present}
        if column_key(name) in spellings:
            return
        nearest = difflib.get_close_matches(column_key(name), spellings, n=1)
        hint = f"did you mean {quote(spellings[nearest[0]])}? " if nearest else ""
        raise self._job.error(
            key, f"{path} has no column {quote(name)}; {hint}its columns are {quote_all(present)}"
        )


def _keys(names: Sequence[str] | None) -> list[str]:
    return [column_key(name) for name in names or ()]


def _is_number(value: object) -> bool:
    return parse_number(str(value)) is not None


def _whole_lines(pieces: Iterable[Record]) -> Iterator[Record]:
    for place, line in itertools.groupby(pieces, lambda piece: piece.place):
        yield Record(place, {"text": "".join(piece.fields["text"] for piece in line)})
