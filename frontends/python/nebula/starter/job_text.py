"""Writes a job as commented TOML."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tomlkit

from nebula.data.records import SURROGATE
from nebula.errors import InputError

_WIDEST_ALIGNED = 40
_TRUST = '# trust = ["rented"]  # for real clouds: those that may get what is made from this data'
_CLOUDS = """\
# As it stands, the job runs in one local cloud with every core. To train across two, take the "#"
# off the lines below. `nebula train` still runs both here, with the link slowed as stated.
# Real clouds also need `trust` under [data], since "rented" could rebuild the text.

# [[cloud]]
# name = "home"  # the first cloud owns the data

# [[cloud]]
# name = "rented"
# ssh = "me@gpu.example.org"  # how `nebula run` logs in there
# device = "cpu"  # or cuda, npu; without this key, `nebula run` takes a GPU if there is one

# [[link]]
# between = ["home", "rented"]
# bandwidth = "100Mbit/s"
# rtt = "50ms"
"""


@dataclass(frozen=True)
class Setting:
    key: str
    value: object
    why: str = ""


Tables = Mapping[str, Sequence[Setting]]


def write(tables: Tables, job_file: Path, command: str) -> str:
    """Paths are written as they are seen from `job_file`."""
    parts = [
        f"# Written by `nebula init`; change whatever it guessed wrong.\n{_comment(command)}\n"
    ]
    for name, settings in tables.items():
        trust = [_TRUST] if name == "data" else []
        parts.append("\n".join([f"[{name}]", *lines(settings, job_file), *trust, ""]))
    return "\n".join([*parts, _CLOUDS])


def lines(settings: Sequence[Setting], job_file: Path) -> list[str]:
    folder = job_file.parent.resolve()
    pairs = [tomlkit.dumps({s.key: _value(s.value, folder)}).strip() for s in settings]
    width = max((len(pair) for pair in pairs if len(pair) <= _WIDEST_ALIGNED), default=0)
    return [
        f"{pair:<{width}}  {_comment(setting.why)}" if setting.why else pair
        for pair, setting in zip(pairs, settings, strict=True)
    ]


def _comment(text: str) -> str:
    """A line break in a user's name would end the comment, and what follows would be a key."""
    return "# " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _value(value: object, folder: Path) -> object:
    match value:
        case Path():
            return _value(_relative(value, folder), folder)
        case str() if SURROGATE.search(value):
            raise InputError(f"{value!a}: a job can hold only names in UTF-8; rename this")
        case [only]:
            return _value(only, folder)
        case list() | tuple():
            return [_value(item, folder) for item in value]
        case dict():
            table = tomlkit.inline_table()
            table.update(value)
            return table
    return value


def _relative(path: Path, folder: Path) -> str:
    # The name is left alone: a link in the hub's cache leads to a file without its extension.
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    relative = os.path.relpath(whole, folder)
    if relative.startswith("../../"):
        return str(whole)
    # Without this, a job would take these for a hub name and for the home folder.
    is_ambiguous = (path.is_dir() and not relative.startswith(".")) or relative.startswith("~")
    return f"./{relative}" if is_ambiguous else relative
