"""Opens a data file with the reader that its name calls for."""

from collections.abc import Set
from pathlib import Path

from nebula.data.broken_rows import BrokenRows
from nebula.data.delimited import read_delimited
from nebula.data.records import Table, column_key
from nebula.data.spreadsheets import read_workbook
from nebula.data.structured import read_json, read_parquet
from nebula.data.text_files import PIECE_CHARACTERS, TextFile, read_conll, read_plain
from nebula.errors import InputError


def read_table(
    path: Path, encoding: str | None, wanted: Set[str], broken: BrokenRows | None = None
) -> Table:
    """`wanted` holds the keys of the columns that the task could use."""
    file, broken = TextFile(path, encoding), broken or BrokenRows()
    match Path(path.name.lower().removesuffix(".gz")).suffix:
        case ".csv":
            return read_delimited(file, ",", wanted, broken)
        case ".tsv" | ".tab":
            return read_delimited(file, "\t", wanted, broken)
        case ".txt" if _starts_with_header(file, wanted):
            return read_delimited(file, "\t", wanted, broken)
        case ".txt" | ".md":
            return read_plain(file)
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(file, broken)
        case ".parquet" | ".pq":
            return read_parquet(path)
        case ".conll" | ".iob":
            return read_conll(file, broken)
        case ".xlsx" | ".xlsm" if path.suffix.lower() != ".gz":
            return read_workbook(path, wanted)
        case ".xls" | ".ods" | ".numbers":
            raise InputError(f"{path}: this format is not read; save it as .xlsx or CSV UTF-8")
    raise InputError(
        f"{path}: the name does not tell the format; "
        "end it with .csv, .tsv, .jsonl, .json, .parquet, .xlsx, .conll or .txt"
    )


def _starts_with_header(file: TextFile, wanted: Set[str]) -> bool:
    """Excel saves its tab-delimited and Unicode text tables as .txt."""
    names = next(file.lines(PIECE_CHARACTERS), "").split("\t")
    return len(names) > 1 and any(column_key(name) in wanted for name in names)
