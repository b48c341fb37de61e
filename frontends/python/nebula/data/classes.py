"""Class names: which spellings mean the same class, and the number that each class gets."""

import functools
import re
import unicodedata
from collections.abc import Sequence, Set

from nebula.data.records import Cell, NamedClass, parse_number, quote, quote_all
from nebula.data.writer import IGNORED

# What data sets and their tools write where a row has no label.
NUMERIC_MARKS = (-1, -99, IGNORED, -999)
USUAL_MARKS = frozenset({*map(str, NUMERIC_MARKS), "-", "?", "nan", "unlabeled", "unlabelled"})
_WHOLE = re.compile(r"(-?\d+)\.0*", re.ASCII)


class Classes:
    def __init__(
        self,
        names: Sequence[str],
        *,
        numbering: Sequence[str] = (),
        unlabelled: Sequence[object] | None = None,
        rare: Set[int] = frozenset(),
    ) -> None:
        """`numbering` holds the names that labels 0, 1, ... stand for, if the user has said so.

        `unlabelled` holds the marks of a missing label. By default they are the usual ones that
        name no class. `rare` holds the classes whose names are known only from a few rows.
        """
        self.names = list(names)
        self.rare = rare
        self._by_key = {class_key(name): index for index, name in enumerate(names)}
        # Seeded with the names themselves, so that listed classes may differ by case alone.
        self._by_spelling = {name: index for index, name in enumerate(names)}
        self._numbers_are_names = any(parse_number(name) is not None for name in names)
        self._numbering = () if self._numbers_are_names else numbering
        if unlabelled is None:
            self._marks = USUAL_MARKS.difference(self._by_key) if names else frozenset()
        else:
            self._marks = frozenset(class_key(str(mark)) for mark in unlabelled)

    def is_unlabelled(self, cell: Cell) -> bool:
        if not self._marks or isinstance(cell.value, list | dict):
            return False
        return _is_among(cell.text(), self._marks)

    def index(self, cell: Cell) -> int:
        if (index := self.find(spelling(cell))) is not None:
            return index
        value = cell.value
        is_named = isinstance(value, NamedClass)
        if is_named and all(self.find(name) is None for name in value.names):
            return self.index(cell.holding(value.number))
        if parse_number(cell.text()) is not None and not self._numbers_are_names:
            remedy = "list them in the order of their numbers, from 0, as label_names under [data]"
        else:
            remedy = "correct it, or list every class in label_names under [data]"
        raise cell.error(
            f"has the label {quote(value)}, but the classes are {quote_all(self.names)}; {remedy}"
        )

    def find(self, label: str) -> int | None:
        if label not in self._by_spelling:
            key = class_key(label)
            whole = whole_key(key)
            if (index := self._by_key.get(key, self._by_key.get(whole))) is not None:
                self._by_spelling[label] = index
            elif whole.isdecimal() and int(whole) < len(self._numbering):
                return self.find(self._numbering[int(whole)])
            elif whole.isdecimal():
                return self._padded(whole)
        return self._by_spelling.get(label)

    def _padded(self, digits: str) -> int | None:
        """A spreadsheet turns the code `007` into `7`."""
        alike = [
            i for key, i in self._by_key.items() if key.isdecimal() and int(key) == int(digits)
        ]
        return alike[0] if len(alike) == 1 else None


@functools.lru_cache(maxsize=4096)
def _is_among(label: str, keys: frozenset[str]) -> bool:
    return not keys.isdisjoint([key := class_key(label), whole_key(key)])


def spelling(cell: Cell) -> str:
    if cell.is_empty():
        raise cell.error(
            'is empty; give the row a label, or leave out such rows with unlabelled = [""] '
            "under [data]"
        )
    if isinstance(cell.value, list):
        raise cell.error(
            f"holds {quote(cell.value)}, but a row can have only one class; "
            'for several, set task = "multi-label"'
        )
    return cell.text()


def tidy(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).split())


def class_key(label: str) -> str:
    """Equal for `Positive` and `positive. `, and for `1` and pandas' `1.0`.

    Other zeros count, since a code such as `1.10` or `01` is not a number.
    """
    text = tidy(label).casefold()
    if parse_number(text) is not None:
        text = text.replace("\N{MINUS SIGN}", "-").replace(",", ".")
        return text.removeprefix("+").removesuffix(".0")
    return text.removesuffix(".") if text[:-1].isalpha() else text


def whole_key(key: str) -> str:
    """Drops the zeros of `1.00`, for where no label has a fraction."""
    return found[1] if (found := _WHOLE.fullmatch(key)) else key
