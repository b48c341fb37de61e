"""Formats whose values have types and nest: JSON Lines, JSON arrays, SQuAD and Parquet."""

import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nebula.data.broken_rows import BrokenRows
from nebula.data.records import NamedClass, Place, Record, Table, column_key, quote
from nebula.data.text_files import TextFile
from nebula.errors import InputError

_SQUAD_START = re.compile(r'\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[')
_RECORDS_THAT_NAME_COLUMNS = 100
_PARQUET_BATCH_ROWS = 256

_Objects = Iterator[tuple[Place, Any]]


def read_json(file: TextFile, broken: BrokenRows) -> Table:
    """The content decides the kind of JSON, since all three go by either file extension."""
    with file.open() as stream:
        start = stream.read(4096).lstrip("\ufeff \t\n")
    if start.startswith("["):
        return _table(file.path, _only_objects(_array_items(file, "item"), broken))
    if _SQUAD_START.match(start):
        return _table(file.path, _squad_questions(file, broken))
    return _table(file.path, _only_objects(_json_lines(file, broken), broken))


def read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterator[Any]:
        try:
            # Buffered reads keep memory flat even if the file is one huge row group.
            with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                classes = _class_names(file.schema_arrow.metadata or {})
                for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                    for row in batch.to_pylist():
                        yield row | {c: _named(row[c], classes[c]) for c in classes if c in row}
        except (pyarrow.ArrowException, OSError) as failure:
            raise InputError(f"{path}: this is not a whole Parquet file ({failure})") from None

    return _table(path, ((Place(path, n, "row"), row) for n, row in enumerate(rows(), 1)))


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, tuple[str, ...]]:
    """The `datasets` library stores classes as numbers, and each column's names in the schema."""

    def names(feature: Any) -> tuple[str, ...]:
        if isinstance(feature, list):  # a list of classes, in one of its two notations
            return names(feature[0])
        if feature.get("_type") == "ClassLabel":
            return tuple(map(str, feature.get("names") or ()))
        return names(feature["feature"]) if "feature" in feature else ()

    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {column: found for column, feature in features.items() if (found := names(feature))}
    except (LookupError, ValueError, TypeError, AttributeError):
        return {}


def _named(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return NamedClass(value, names) if type(value) is int and 0 <= value < len(names) else value


def _table(path: Path, objects: _Objects) -> Table:
    flat = ((place, dict(_flatten(value))) for place, value in objects)
    first = list(itertools.islice(flat, _RECORDS_THAT_NAME_COLUMNS))
    if not first:
        raise InputError(f"{path}: the file has no records")
    columns = {column_key(name): name for _, fields in first for name in fields}
    records = (
        Record(place, {column_key(name): value for name, value in fields.items()})
        for place, fields in itertools.chain(first, flat)
    )
    return Table(list(columns.values()), records)


def _only_objects(values: _Objects, broken: BrokenRows) -> _Objects:
    for place, value in values:
        if isinstance(value, dict):
            yield place, value
        else:
            broken.meet(place, f'a record is an object like {{"text": ...}}, not {quote(value)}')


def _flatten(fields: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """Members of nested objects are columns too, such as translation.en."""
    for name, value in fields.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")


def _json_lines(file: TextFile, broken: BrokenRows) -> _Objects:
    for number, line in enumerate(file.lines(), 1):
        text = line.strip().removesuffix(",")
        if not text or text.startswith(("```", "//")):
            continue
        place = Place(file.path, number)
        try:
            yield place, json.loads(text, strict=False)
        except (ValueError, RecursionError) as failure:
            cause = re.sub(r"line 1 (column \d+).*", r"\1", str(failure))
            broken.meet(
                place,
                f"this is not JSON ({cause}); write one whole object on each line, "
                "or make the file one array of objects",
            )


class _Utf8Reader:
    """Gives the streaming parser the only encoding that it reads."""

    def __init__(self, file: TextFile, stream: io.TextIOWrapper) -> None:
        self._file = file
        self._stream = stream
        self._line = 1

    def read(self, size: int) -> bytes:
        text = self._stream.read(size)
        self._file.check_decoded(text, self._line)
        if self._line == 1:
            text = text.removeprefix("\ufeff")
        self._line += text.count("\n")
        return text.encode()


def _array_items(file: TextFile, prefix: str, unit: str = "record") -> _Objects:
    import ijson

    number = 0
    with file.open() as stream:
        items = ijson.items(_Utf8Reader(file, stream), prefix, use_float=True)
        try:
            for number, item in enumerate(items, 1):
                yield Place(file.path, number, unit), item
        except ijson.JSONError as failure:
            cause = str(failure).partition("\n")[0]
            hint = "; in an array, write null in place of NaN" if "NaN" in str(failure) else ""
            raise Place(file.path, number + 1, unit).error(
                f"this is not JSON ({cause}){hint}"
            ) from None


def _squad_questions(file: TextFile, broken: BrokenRows) -> _Objects:
    numbers = itertools.count(1)
    for place, article in _only_objects(_array_items(file, "data.item", "entry"), broken):
        if "paragraphs" not in article:
            yield place, article  # the flat form that the transformers examples read
            continue
        try:
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    fields = {**question, "context": paragraph["context"]}
                    yield Place(file.path, next(numbers), "question"), fields
        except (KeyError, TypeError):
            raise place.error('each SQuAD paragraph needs a "context" and a "qas" list') from None
