"""What each column of a table holds, judged from a sample of its rows."""

import csv
import random
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean, mode
from typing import Generic, TypeVar

from nebula.data.broken_rows import BrokenRows
from nebula.data.headers import SEARCHED_ROWS
from nebula.data.readers import read_table
from nebula.data.records import Cell, Table, column_key, parse_number
from nebula.data.text_files import TextFile
from nebula.errors import InputError
from nebula.job import Data

_SAMPLE_ROWS = 1000
_DELIMITED = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_ADDRESS = re.compile(r"\w+://\S+|\S+@\S+")
_DATE = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}\b")
_Item = TypeVar("_Item")


class Sample(Generic[_Item]):
    """Drawn evenly from all items, since files are often sorted by label or length."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        self.items: list[_Item] = []
        self.total = 0
        self._random = random.Random(0)
        for item in items:
            self.add(item)

    def add(self, item: _Item) -> None:
        self.total += 1
        if len(self.items) < _SAMPLE_ROWS:
            self.items.append(item)
        elif (index := self._random.randrange(self.total)) < _SAMPLE_ROWS:
            self.items[index] = item


@dataclass(frozen=True)
class Column:
    name: str
    cells: Sequence[Cell]

    @cached_property
    def values(self) -> list[str]:
        """Those that are not empty."""
        return [str(cell.value).strip() for cell in self.cells if not cell.is_empty()]

    @cached_property
    def distinct(self) -> int:
        return len({value.casefold() for value in self.values})

    @cached_property
    def numbers(self) -> list[float]:
        """Empty unless nearly all values are numbers. Preparation names the odd ones."""
        numbers = [n for n in map(parse_number, self.values) if n is not None]
        return numbers if len(numbers) >= 0.9 * len(self.values) else []

    @property
    def has_fractions(self) -> bool:
        return not all(number.is_integer() for number in self.numbers)

    @property
    def is_dated(self) -> bool:
        return all(map(_DATE.match, self.values))

    @property
    def is_nested(self) -> bool:
        return any(isinstance(cell.structure(), list | dict) for cell in self.cells[:1])

    @property
    def is_filled(self) -> bool:
        return len(self.values) >= 0.9 * len(self.cells)

    @property
    def repeats(self) -> bool:
        """Whether the values recur, as classes do."""
        return 2 <= self.distinct <= max(2, len(self.values) / 2) < len(self.values)

    @cached_property
    def letters(self) -> float:
        """A row's mean count of letters. Ids, dates and addresses have next to none."""
        texts = (_ADDRESS.sub("", value) for value in self.values)
        words = (word for text in texts for word in text.split())
        plain = (word for word in words if not (word.isascii() and re.search(r"\d", word)))
        return sum(sum(map(str.isalpha, word)) for word in plain) / len(self.cells)

    @property
    def is_prose(self) -> bool:
        """Whether the cells that are filled hold sentences or passages, in any script."""
        letters = self.letters * len(self.cells) / max(1, len(self.values))
        if self.repeats or self.distinct < 2:  # as a passage does for each of its questions
            return letters >= 40 and self.distinct > 1
        return letters >= 8 and (self.mean_words >= 3 or not all(map(str.isascii, self.values)))

    @property
    def mean_words(self) -> float:
        return fmean(len(value.split()) for value in self.values or [""])


def survey(data: Data, wanted: Set[str]) -> list[Column]:
    """Of the first file. `wanted` holds the keys of the columns that some task could use."""
    path = data.train[0]
    table = _open(path, data.encoding, wanted, BrokenRows(skips=bool(data.skip_broken_rows)))
    records = Sample(table.records).items
    if not records:
        raise InputError(f"{path}: the file has no rows")
    return [Column(name, [record.cell(name) for record in records]) for name in table.columns]


def _open(path: Path, encoding: str | None, wanted: Set[str], broken: BrokenRows) -> Table:
    """With so many names wanted, a row with the label "question" could pass for the header."""
    marked = read_table(path, encoding, wanted, broken)
    if len(wanted & {column_key(name) for name in marked.columns}) > 1:
        return marked
    plain = read_table(path, encoding, set(), broken)
    header = _first_full_row(TextFile(path, encoding)) if _DELIMITED.search(path.name) else ()
    if header and not set(map(column_key, header)) <= set(map(column_key, plain.columns)):
        is_titled = len(plain.columns) == 1 or _opens_with_title(TextFile(path, encoding))
        if is_titled:
            return read_table(path, encoding, set(map(column_key, header)), broken)
    return plain if len(plain.columns) > 1 else marked


def _opens_with_title(file: TextFile) -> bool:
    """Whether a blank line sets the first apart, and not as one does between all rows."""
    filled = [bool(line.strip(" \t\r\n,;")) for line in islice(file.lines(), 4)]
    return filled == [True, False, True, True]


def _first_full_row(file: TextFile) -> list[str]:
    """The cells of the first line that has as many as most lines, if that is more than one."""
    start = int(_opens_with_title(file))
    lines = [line for line in islice(file.lines(), start, SEARCHED_ROWS) if line.strip()]
    for separator in ",\t;|":
        rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
        width = mode(map(len, rows))
        for row in rows:
            if len(row) == width and len(names := [cell for cell in row if cell.strip()]) > 1:
                return names
    return []
