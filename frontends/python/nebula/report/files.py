"""Reads the JSON that a run leaves. The run may still be writing, and the files may be damaged."""

import json
from pathlib import Path

from nebula.errors import InputError
from nebula.training.records import Record
from nebula.training.tail import Tail


def read_object(file: Path) -> Record:
    """Empty if there is no such file."""
    return parse_object(file.read_bytes(), str(file)) if file.is_file() else {}


def read_lines(file: Path, *numbers: str) -> list[Record]:
    """Each line must have these `numbers`."""
    records = []
    for index, line in enumerate(Tail(file).read(), 1):
        records.append(parse_object(line, f"{file}:{index}"))
        for key in numbers:
            if not is_number(records[-1].get(key)):
                raise InputError(f'{file}:{index}: this line lacks the number "{key}"')
    return records


def parse_object(text: str | bytes, place: str) -> Record:
    try:
        value = json.loads(text, parse_constant=lambda name: None)
    except ValueError as failure:
        raise InputError(f"{place}: this is not JSON ({getattr(failure, 'msg', '')})") from None
    if not isinstance(value, dict):
        raise InputError(f"{place}: this is no JSON object")
    return value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
