"""CSV and TSV as people and spreadsheets save them: finds the separator, header and quoting."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from nebula.data.broken_rows import BrokenRows
from nebula.data.headers import SEARCHED_ROWS, header_keys, merit
from nebula.data.records import Place, Record, Table
from nebula.data.text_files import TextFile
from nebula.errors import InputError

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_QUOTED_FIELD = re.compile(r'"((?:[^"]++|"")*+)"')
# Far above the library's 128 kB, which a document exceeds; yet an unclosed quote cannot take in
# a whole large file.
_MAX_FIELD_CHARACTERS = 1 << 26
_UNCLOSED = (
    'a field opens with " and does not close with one; enclose the whole field in quotes, '
    'and write each quote inside it as ""'
)


@dataclass(frozen=True)
class _Format:
    separator: str
    header_line: int
    header: list[str]
    spaced: bool  # a space follows each separator
    quoted: bool = True


def read_delimited(
    file: TextFile, usual_separator: str, wanted: Set[str], broken: BrokenRows
) -> Table:
    """`wanted` holds the keys of the columns that the task could use; they mark the header."""
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    layout = _find_header(file, usual_separator, wanted)
    keys = header_keys(layout.header, wanted, Place(file.path, layout.header_line))
    if layout.separator == "\t":
        layout = replace(layout, quoted=_tabs_are_quoted(file, layout))
    records = (
        Record(place, dict(zip(keys, cells, strict=False)))
        for place, cells in _rows(file, layout, broken)
    )
    return Table([name.strip() for name in layout.header if name.strip()], records)


def _find_header(file: TextFile, usual_separator: str, wanted: Set[str]) -> _Format:
    """The line with the most wanted names, so titles and notes above it are passed over."""
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual_separator)
    candidates = [
        _as_header(line, number, separator)
        for number, line in enumerate(itertools.islice(file.lines(), SEARCHED_ROWS), 1)
        if line.strip()
        for separator in separators
    ]
    if not candidates:
        raise InputError(f"{file.path}: the file is empty")
    best = max(candidates, key=lambda candidate: merit(candidate.header, wanted))
    if merit(best.header, wanted)[0]:
        return best
    return max(candidates[: len(separators)], key=lambda candidate: len(candidate.header))


def _as_header(line: str, number: int, separator: str) -> _Format:
    names = next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True))
    return _Format(separator, number, names, spaced=separator != "\t" and f"{separator} " in line)


def _tabs_are_quoted(file: TextFile, layout: _Format) -> bool:
    """Tells the two kinds of TSV apart, by reading the whole file.

    Spreadsheets and pandas quote a field that holds a quote, tab or line break. In GLUE and the
    like a quote is an ordinary character, and honouring it would merge rows without an error.
    """
    open_ended = doubled = needed = bare = ragged = False
    for number, line in enumerate(_from_header(file, layout)):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(layout.header):
            ragged = True
            continue
        for cell in (cell for cell in cells if '"' in cell):
            if match := _QUOTED_FIELD.fullmatch(cell):
                doubled |= '"' in match[1]
                needed |= number == 0 or "," in match[1]
            elif cell.startswith('"') or cell.endswith('"'):
                open_ended = True
            else:
                bare = True
    if ragged or (open_ended and doubled and not bare):
        with_quotes = _count_broken(file, layout)
        without = _count_broken(file, replace(layout, quoted=False))
        if with_quotes != without:
            return with_quotes < without
    # An open-ended field is part of a quoted one only in a file that plainly escapes its quotes.
    return not bare and (doubled or (needed and not open_ended))


def _count_broken(file: TextFile, layout: _Format) -> int:
    broken = BrokenRows(skips=True)
    for _ in _rows(file, layout, broken):
        pass
    return len(broken.places(file.path))


def _from_header(file: TextFile, layout: _Format) -> Iterator[str]:
    return itertools.islice(file.lines(), layout.header_line - 1, None)


class _Lines:
    """Feeds the CSV parser, and can take back the lines that an unclosed quote has swallowed."""

    def __init__(self, lines: Iterator[str], first_number: int) -> None:
        self._lines = lines
        self._number = first_number
        self._row: list[str] = []
        self._again: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self._row.append(self._again.popleft() if self._again else next(self._lines))
        return self._row[-1]

    def start_row(self) -> int:
        """Returns the number of the row's first line."""
        self._number += len(self._row)
        self._row.clear()
        return self._number

    def end_row_at_first_line(self) -> None:
        self._again.extendleft(reversed(self._row[1:]))
        del self._row[1:]


def _rows(file: TextFile, layout: _Format, broken: BrokenRows) -> Iterator[tuple[Place, list[str]]]:
    lines = _Lines(_from_header(file, layout), layout.header_line)
    reader = csv.reader(
        lines,
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    named = max((i + 1 for i, name in enumerate(layout.header) if name.strip()), default=0)
    header = None
    while True:
        place = Place(file.path, lines.start_row())
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            broken.meet(place, _UNCLOSED)
            lines.end_row_at_first_line()
            continue
        if place.number == layout.header_line:
            header = cells
        # A repeated header comes from joining files, a fence from copying out of Markdown.
        if not "".join(cells).strip() or cells in (header, ["```"]):
            continue
        if len(cells) < named or "".join(cells[named:]).strip():
            broken.meet(place, _wrong_width(len(cells), named, layout))
        else:
            yield place, cells


def _wrong_width(count: int, expected: int, layout: _Format) -> str:
    separator = _SEPARATORS[layout.separator]
    remedy = (
        f"there is a value too many, or a text that holds a {separator} needs quotes around it"
        if count > expected
        else "a value is missing, or a text that holds a line break lacks quotes around it"
    )
    return (
        f"the header on line {layout.header_line} has {expected} {separator}-separated fields "
        f"and this row has {count}; {remedy}"
    )
