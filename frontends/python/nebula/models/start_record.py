"""How a starting model differs from its source. It is kept with the export, for every later use."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nebula import console
from nebula.models.heads import Head

_FILE = "start.json"


@dataclass
class StartRecord:
    config_changes: dict[str, Any] = field(default_factory=dict)  # to the source's config.json
    fresh: list[str] = field(default_factory=list)  # the weights that hold drawn values
    # Clauses about the source, to follow its name:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, folder: Path) -> "StartRecord":
        return cls(**json.loads((folder / _FILE).read_bytes()))

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    def remark_on(self, head: Head) -> None:
        self.notes += filter(None, [head.note])
        self.warnings += filter(None, [head.warning])

    def announce(self, source: str) -> None:
        for note in self.notes:
            console.say(f"{source}: {note}.")
        for warning in self.warnings:
            console.warn(f"{source}: {warning}")
