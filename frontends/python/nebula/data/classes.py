"""Class names: which spellings mean the same class, and the number that each class gets."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from nebula.data.records import Cell, parse_number, quote, quote_all
from nebula.data.tally import Tally

_MAX_CLASSES = 50_000


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._by_key = {_key(name): index for index, name in enumerate(names)}
        # Seeded with the names themselves, so that listed classes may differ by case alone.
        self._by_spelling = {name: index for index, name in enumerate(names)}
        self._numbers_are_names = any(parse_number(name) is not None for name in names)

    @classmethod
    def gather(cls, cells: Iterable[Cell], model_names: Sequence[str], tally: Tally) -> "Classes":
        """The classes that occur, sorted; or in the model's order if it knows the same ones."""
        counts: Counter[str] = Counter()
        for cell in cells:
            counts[_spelling(cell)] += 1
            if len(counts) > _MAX_CLASSES:
                raise cell.error(f"has over {_MAX_CLASSES:,} different values; is it the label?")
        spellings = defaultdict(list)
        for spelling, _ in counts.most_common():
            spellings[_key(spelling)].append(spelling)
        for group in spellings.values():
            if len(group) > 1:
                tally.remark(f"labels {quote_all(group)} are taken as one class")
        rare = [group[0] for group in spellings.values() if sum(counts[s] for s in group) == 1]
        if rare and counts.total() > 20 * len(spellings):
            tally.remark(f"only one row has the label {quote_all(rare)}; is it mistyped?")

        if sorted(map(_key, model_names)) == sorted(spellings):
            return cls(model_names)
        if all(parse_number(key) is not None for key in spellings):
            return cls([_numeral(spellings[key][0]) for key in sorted(spellings, key=float)])
        return cls([_tidy(spellings[key][0]) for key in sorted(spellings)])

    def index(self, cell: Cell) -> int:
        spelling = _spelling(cell)
        if spelling not in self._by_spelling:
            self._by_spelling[spelling] = self._look_up(cell, _key(spelling))
        return self._by_spelling[spelling]

    def _look_up(self, cell: Cell, key: str) -> int:
        if key in self._by_key:
            return self._by_key[key]
        if not self._numbers_are_names and key.isdecimal() and int(key) < len(self.names):
            return int(key)
        raise cell.error(
            f"has the label {quote(cell.value)}, but the classes are {quote_all(self.names)}; "
            "correct it, or list every class in label_names under [data]"
        )


def _spelling(cell: Cell) -> str:
    if cell.is_empty() or cell.value != cell.value:  # pandas writes a missing value as NaN
        raise cell.error("is empty; give the row a label, or remove it")
    if isinstance(cell.value, list):
        raise cell.error(f"holds {quote(cell.value)}, but a row can have only one class")
    return cell.text()


def _tidy(spelling: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", spelling).split())


def _numeral(spelling: str) -> str:
    """A code such as `007` keeps its zeros, and pandas' `1.0` is `1`."""
    return _tidy(spelling) if spelling.strip().isdecimal() else _key(spelling)


def _key(spelling: str) -> str:
    """Equal for `Positive` and `positive. `, and for `1` and `1.0`."""
    number = parse_number(spelling)
    if number is not None and abs(number) < 2**53:
        return str(int(number)) if number.is_integer() else repr(number)
    text = _tidy(spelling).casefold()
    return text.removesuffix(".") if text[:-1].isalpha() else text
