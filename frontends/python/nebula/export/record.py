"""nebula.json, in model/ and adapter/: where a model came from, and which files are Nebula's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

FILE_NAME = "nebula.json"
_VERSION = 1


@dataclass(frozen=True)
class Record:
    """Release 0.1 wrote only the first two fields, and `label_names` beside an ONNX file."""

    plan_hash: str
    step: int
    task: str | None = None
    commits: Mapping[str, str] = field(default_factory=dict)  # as `hub.pin` takes them
    label_names: Sequence[str] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)  # see `Setup.facts`
    head: Mapping[str, Any] | None = None  # what to load an adapter's base model with
    has_adapter: bool = False
    # The merged model's own, after a run on quantized weights: `rows`, `loss` and so on.
    scores: Mapping[str, Any] | None = None
    files: Sequence[str] | None = None
    is_whole: bool = True  # False while the files are being replaced

    @classmethod
    def load(cls, folder: Path) -> "Record | None":
        try:
            content = json.loads((folder / FILE_NAME).read_bytes())
            return cls(
                **{key.name: content[key.name] for key in fields(cls) if key.name in content}
            )
        except (OSError, ValueError, TypeError):
            return None

    def __str__(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)}, indent=2) + "\n"
