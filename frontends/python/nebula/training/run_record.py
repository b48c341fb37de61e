"""DIR/run.json: which job a folder of `nebula train` belongs to, and what it was compiled from."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from nebula.errors import InputError

_VERSION = 1


@dataclass(frozen=True)
class RunRecord:
    job: Mapping[str, Any]
    plan_hash: str
    release: str  # the one that began the run
    inputs: str  # equal digests compile to equal bundles
    data: str  # a digest of the prepared tensors
    # Release 0.1.0 recorded none of the rest.
    model: str | None = None  # a digest of the models' own files
    commits: Mapping[str, str] = field(default_factory=dict)  # see `hub.commits`
    bundles: Mapping[str, str] = field(default_factory=dict)  # each compiled file's SHA-256
    carried_from: Sequence[str] = ()  # what `--from` named

    @classmethod
    def read(cls, file: Path) -> "RunRecord | None":
        if not file.exists():
            return None
        with suppress(ValueError, KeyError, TypeError, IsADirectoryError):
            content = json.loads(file.read_bytes())
            if content["version"] == _VERSION:
                return cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})
        raise InputError(
            f"{file.parent} holds a {file.name} that this release's `nebula train` did not write; "
            "choose another --out folder, and add --from if this one holds a run to go on with"
        )

    def as_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    @property
    def clouds(self) -> list[str]:
        return [cloud["name"] for cloud in self.job["cloud"]]


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Describes each key in which two jobs differ. One that only one release knows is left out."""
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return {
        key: f"{key} was {json.dumps(old[key])} and is {json.dumps(new[key])}"
        for key in old
        if key in new and old[key] != new[key]
    }


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if key in ("cloud", "link", "data", "model") and isinstance(value, list):
            yield f"the number of {'data set' if key == 'data' else key}s", len(value)
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
