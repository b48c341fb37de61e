"""DATA/manifest.json: all that the compiler and the other clouds need to know of prepared data."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from nebula.errors import InputError

_VERSION = 1
FILE_NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    folder: Path
    splits: Mapping[str, Mapping[str, Any]]
    label_names: Sequence[str] | None
    preparation: Mapping[str, Any]  # only Python reads this part

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / FILE_NAME
        try:
            content = json.loads(path.read_bytes())
            if content["version"] != _VERSION:
                raise InputError(
                    f"{path}: the format is version {content['version']}, but this release reads "
                    f"version {_VERSION}; run `nebula prepare` again"
                )
            splits, preparation = content["splits"], content.get("preparation") or {}
            return cls(folder, splits, content.get("label_names"), preparation)
        except (OSError, ValueError, KeyError, TypeError) as failure:
            raise InputError(
                f"{path}: cannot read the manifest ({failure}); "
                "give a folder that `nebula prepare` wrote"
            ) from None

    def save(self) -> None:
        content = {
            "version": _VERSION,
            "splits": self.splits,
            "label_names": self.label_names,
            "preparation": self.preparation,
        }
        text = json.dumps(content, indent=1, ensure_ascii=False)
        (self.folder / FILE_NAME).write_text(text + "\n", encoding="utf-8")

    @property
    def tensor_names(self) -> list[str]:
        return list(next(iter(self.splits.values()))["tensors"])

    def has_tensors(self, split: str) -> bool:
        """False also in a cloud that was given the manifest alone."""
        return split in self.splits and (self.folder / self.splits[split]["file"]).is_file()

    def tensor(self, split: str, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.splits[split]["rows"])
        with safe_open(self.folder / self.splits[split]["file"], "numpy") as file:
            return np.asarray(file.get_slice(name)[start:stop])

    def references(self) -> list[Any]:
        """What scoring needs of each evaluation row beyond its labels."""
        with references_path(self.folder).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]


def references_path(folder: Path) -> Path:
    return folder / "eval.references.jsonl"
