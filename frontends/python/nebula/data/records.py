"""What every reader gives: records that know where they came from, and typed access to values."""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from nebula.errors import InputError

# Neither can be encoded again: bytes that failed to decode, and halves of JSON's escaped pairs.
SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Place:
    """A line of a file or, in formats without lines, a numbered unit such as a row."""

    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        separator = ":" if self.unit == "line" else f": {self.unit} "
        return f"{self.path}{separator}{self.number}"

    def error(self, message: str) -> "RowError":
        return RowError(self, message)


class RowError(InputError):
    """A fault at one place in a file."""

    def __init__(self, place: Place, fault: str) -> None:
        super().__init__(f"{place}: {fault}")
        self.place, self.fault = place, fault


@dataclass(frozen=True)
class Record:
    place: Place
    fields: Mapping[str, Any]  # keyed by `column_key`

    def cell(self, name: str) -> "Cell":
        return Cell(self.place, name, self.fields.get(column_key(name)))


@dataclass(frozen=True)
class Table:
    """A file that is being read. Its records can be taken once."""

    columns: Sequence[str]  # as the file spells them
    records: Iterator[Record]
    prose: bool = False  # the records are consecutive lines of one text


@dataclass(frozen=True)
class NamedClass:
    """A class that a file stores as a number, with the names of all classes in its schema."""

    number: int
    names: tuple[str, ...]

    def __str__(self) -> str:
        return self.names[self.number]


@dataclass(frozen=True)
class FailedFormula:
    """What a spreadsheet shows in place of a value, such as #N/A."""

    shown: str

    def __str__(self) -> str:
        return self.shown


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Column names match whatever their letter case and surrounding spaces."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def texts_in(value: Any) -> Iterator[str]:
    """All text in a value, such as a list of words or of messages."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def quote(value: object, limit: int = 60) -> str:
    """Shows a user's value in a message: shortened, and with control characters escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quote_all(values: Sequence[object], limit: int = 12) -> str:
    rest = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(quote(value) for value in values[:limit]) + rest


def parse_number(text: str) -> float | None:
    """Reads 1.5, 1e3 and 1,5; but not 1,234, which means different things in different places."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    if _DECIMAL_COMMA.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text):
        text = text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None


@dataclass(frozen=True, slots=True)
class Cell:
    """One value of a record. Tables hold only text, so lists and numbers may be written as text."""

    place: Place
    column: str
    value: Any

    def error(self, message: str) -> InputError:
        return self.place.error(f"column {quote(self.column)} {message}")

    def holding(self, value: Any) -> "Cell":
        """A part of this cell's value, at the same place."""
        return Cell(self.place, self.column, value)

    def is_empty(self) -> bool:
        if isinstance(self.value, str):
            return not self.value.strip()
        return is_missing(self.value) or self.value == []

    def text(self) -> str:
        if isinstance(self.value, str):
            if SURROGATE.search(self.value):
                raise self.error("holds half of a Unicode surrogate pair; remove that \\u escape")
            return self.value
        if self.is_empty():
            return ""
        if isinstance(self.value, NamedClass | Decimal):
            return str(self.value)
        if isinstance(self.value, FailedFormula):
            raise self.error(f"holds {quote(self.value)}, the mark of a failed formula; correct it")
        if isinstance(self.value, int | float) and abs(self.value) != math.inf:
            return json.dumps(self.value)
        raise self.error(f"holds {quote(self.value)}, but this task needs text there")

    def number(self) -> float:
        if self.is_empty():
            raise self.error("is empty; give the row a number, or remove it")
        if isinstance(self.value, NamedClass):
            return self.value.number
        number = parse_number(self.text())
        if number is None and "," in self.text():
            raise self.error(
                f"holds {quote(self.value)}, where the comma may mark thousands or decimals; "
                "write numbers like 1234.5"
            )
        if number is None or math.fabs(number) > _FLOAT32_MAX:
            raise self.error(f"holds {quote(self.value)}; write a finite number like 1234.5")
        return number

    def structure(self) -> Any:
        """The value, with JSON that a table holds as text decoded."""
        if isinstance(self.value, str) and self.value.lstrip().startswith(("[", "{")):
            try:
                return json.loads(self.value)
            except (ValueError, RecursionError):
                pass
        return self.value

    def items(self) -> list["Cell"]:
        """The members of a list, or the words of a text."""
        value = self.structure()
        if isinstance(value, list):
            return [self.holding(item) for item in value]
        if re.fullmatch(r"\['.*'\]", self.text(), re.DOTALL):
            raise self.error("holds a list as Python prints it; save the data as JSON Lines")
        return [self.holding(word) for word in self.text().split()]
