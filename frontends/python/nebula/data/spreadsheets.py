"""Excel workbooks: finds the sheet and the header row, and reads the values that cells show."""

import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula.data.headers import SEARCHED_ROWS, header_keys, merit
from nebula.data.records import FailedFormula, Place, Record, Table, quote, quote_all
from nebula.errors import InputError


@dataclass(frozen=True)
class _Header:
    sheet: str
    row: int
    names: list[str]


def read_workbook(path: Path, wanted: Set[str]) -> Table:
    """`wanted` holds the keys of the columns that the task could use; they mark the header."""
    header = _find_header(path, wanted)
    unit = f"sheet {quote(header.sheet)}, row"
    keys = header_keys(header.names, wanted, Place(path, header.row, unit))

    def records() -> Iterator[Record]:
        with _opened(path) as book:
            for number, values in _rows(book[header.sheet]):
                if number > header.row and _as_names(values) != header.names:
                    padded = itertools.chain(values, itertools.repeat(None))
                    yield Record(Place(path, number, unit), dict(zip(keys, padded, strict=False)))

    return Table([name for name in header.names if name], records())


def _find_header(path: Path, wanted: Set[str]) -> _Header:
    def merit_of(header: _Header) -> tuple[int, bool]:
        return merit(header.names, wanted)

    headers = []
    with _opened(path) as book:
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            rows = itertools.islice(_rows(sheet), SEARCHED_ROWS)
            if tops := [_Header(sheet.title, number, _as_names(row)) for number, row in rows]:
                headers.append(max(tops, key=merit_of))
    if not headers:
        raise InputError(f"{path}: the workbook is empty")
    best = max(headers, key=merit_of)
    rivals = [header.sheet for header in headers if merit_of(header) == merit_of(best)]
    if len(rivals) > 1:
        raise InputError(
            f"{path}: each of the sheets {quote_all(rivals)} could hold the data; "
            "save each that you need as a file of its own"
        )
    return best


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and drawings that it passes over
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield book
    # Both XML parsers that it may use raise a kind of SyntaxError.
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, OSError) as failure:
        raise InputError(
            f"{path}: this is not a whole .xlsx workbook, or it has a password ({failure}); "
            "save it again, or as CSV UTF-8"
        ) from None


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """The rows that hold something, with their numbers."""
    sheet.reset_dimensions()  # some programs record a size that leaves rows out
    for number, cells in enumerate(sheet.iter_rows(), 1):
        values = [_value(cell) for cell in cells]
        if any(_as_names(values)):
            yield number, values


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return FailedFormula(cell.value)
    if isinstance(cell.value, str):
        return unescape(cell.value).replace("\r\n", "\n")
    return cell.value


def _as_names(values: list[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in values]
