"""CSV and TSV as people and spreadsheets save them: finds the separator, header and quoting."""

import csv
import itertools
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from nebula.data.records import Place, Record, Table, column_key, quote
from nebula.data.text_files import TextFile
from nebula.errors import InputError

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_HEADER_SEARCH_LINES = 30
_QUOTED_FIELD = re.compile(r'"((?:[^"]++|"")*+)"')
# Far above the library's 128 kB, which a document exceeds; yet an unclosed quote cannot take in
# a whole large file.
_MAX_FIELD_CHARACTERS = 1 << 26


@dataclass(frozen=True)
class _Format:
    separator: str
    header_line: int
    header: list[str]
    spaced: bool  # a space follows each separator
    quoted: bool = True


def read_delimited(file: TextFile, usual_separator: str, wanted: Set[str]) -> Table:
    """`wanted` holds the keys of the columns that the task could use; they mark the header."""
    csv.field_size_limit(_MAX_FIELD_CHARACTERS)
    layout = _find_header(file, usual_separator, wanted)
    keys = [column_key(name) for name in layout.header]
    for key in keys:
        if key in wanted and keys.count(key) > 1:
            raise Place(file.path, layout.header_line).error(
                f"two columns are named {quote(key)}; rename one"
            )
    if layout.separator == "\t":
        layout = replace(layout, quoted=_tabs_are_quoted(file, layout))
    records = (
        Record(place, dict(zip(keys, cells, strict=False))) for place, cells in _rows(file, layout)
    )
    return Table([name.strip() for name in layout.header if name.strip()], records)


def _find_header(file: TextFile, usual_separator: str, wanted: Set[str]) -> _Format:
    """The line with the most wanted names, so titles and notes above it are passed over."""
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual_separator)
    candidates = [
        _as_header(line, number, separator)
        for number, line in enumerate(itertools.islice(file.lines(), _HEADER_SEARCH_LINES), 1)
        if line.strip()
        for separator in separators
    ]
    if not candidates:
        raise InputError(f"{file.path}: the file is empty")

    def merit(candidate: _Format) -> tuple[int, bool]:
        # A title may be a wanted word too, but it stands alone.
        names = {column_key(name) for name in candidate.header} - {""}
        return len(wanted & names), len(names) > 1

    best = max(candidates, key=merit)
    if merit(best)[0]:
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
    open_ended = doubled = needed = bare = False
    for number, line in enumerate(_from_header(file, layout)):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != len(layout.header):
            return _reads_cleanly(file, layout)
        for cell in (cell for cell in cells if '"' in cell):
            if match := _QUOTED_FIELD.fullmatch(cell):
                doubled |= '"' in match[1]
                needed |= number == 0 or "," in match[1]
            elif cell.startswith('"') or cell.endswith('"'):
                open_ended = True
            else:
                bare = True
    if bare:
        return False
    # An open-ended field is part of a quoted one only in a file that plainly escapes its quotes.
    return doubled and _reads_cleanly(file, layout) if open_ended else doubled or needed


def _reads_cleanly(file: TextFile, layout: _Format) -> bool:
    try:
        for _ in _rows(file, layout):
            pass
    except InputError:
        return False
    return True


def _from_header(file: TextFile, layout: _Format) -> Iterator[str]:
    return itertools.islice(file.lines(), layout.header_line - 1, None)


def _rows(file: TextFile, layout: _Format) -> Iterator[tuple[Place, list[str]]]:
    reader = csv.reader(
        _from_header(file, layout),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.spaced,
        strict=True,
    )
    named = max((i + 1 for i, name in enumerate(layout.header) if name.strip()), default=0)
    place = Place(file.path, layout.header_line)
    try:
        header = next(reader)
        while True:
            place = Place(file.path, layout.header_line + reader.line_num)
            if (cells := next(reader, None)) is None:
                return
            # A repeated header comes from joining files, a fence from copying out of Markdown.
            if not "".join(cells).strip() or cells in (header, ["```"]):
                continue
            if len(cells) < named or "".join(cells[named:]).strip():
                raise place.error(_wrong_width(len(cells), named, layout))
            yield place, cells
    except csv.Error:
        raise place.error(
            'a field opens with " and does not close with one; enclose the whole field in quotes, '
            'and write each quote inside it as ""'
        ) from None


def _wrong_width(count: int, expected: int, layout: _Format) -> str:
    separator = _SEPARATORS[layout.separator]
    remedy = (
        f"a text that holds a {separator} needs quotes around it"
        if count > expected
        else "a value is missing, or a text that holds a line break lacks quotes around it"
    )
    return (
        f"the header on line {layout.header_line} has {expected} {separator}-separated fields "
        f"and this row has {count}; {remedy}"
    )
