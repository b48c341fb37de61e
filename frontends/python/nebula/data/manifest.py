"""Describes prepared data, in two files.

DATA/manifest.json is all that the compiler and the other clouds need, and quotes no row.
DATA/private.json holds whatever may, and stays with the tensors.
"""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from nebula import cache
from nebula.errors import InputError

_VERSION = 1
FILE_NAME = "manifest.json"
PRIVATE_FILE = "private.json"
_PRIVATE_KEYS = ("columns", "notes")


@dataclass(frozen=True)
class Manifest:
    folder: Path
    splits: Mapping[str, Mapping[str, Any]]
    label_names: Sequence[str] | None
    preparation: Mapping[str, Any]  # the compiler reads only its `masking`
    rare_classes: Set[int] = field(default_factory=frozenset)  # manifest.json does not name them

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
            names, rare = content.get("label_names"), frozenset(content.get("rare_classes", ()))
            if (path := folder / PRIVATE_FILE).is_file():
                private = json.loads(path.read_bytes())
                # A manifest may have been copied over that of other data.
                if private["key"] == preparation.get("key"):
                    names, preparation = (
                        private["label_names"],
                        preparation | private["preparation"],
                    )
            return cls(folder, splits, names, preparation, rare)
        except (OSError, ValueError, KeyError, TypeError) as failure:
            raise InputError(
                f"{path}: cannot read the manifest ({failure}); "
                "give a folder that `nebula prepare` wrote"
            ) from None

    def save(self) -> None:
        facts = self.preparation.items()
        private = {
            "key": self.preparation.get("key"),
            "label_names": self.label_names,
            "preparation": {key: value for key, value in facts if key in _PRIVATE_KEYS},
        }
        shared = {
            "version": _VERSION,
            "splits": self.splits,
            "label_names": self.shared_label_names,
            **({"rare_classes": sorted(self.rare_classes)} if self.rare_classes else {}),
            "preparation": {key: value for key, value in facts if key not in _PRIVATE_KEYS},
        }
        for name, content in ((PRIVATE_FILE, private), (FILE_NAME, shared)):
            text = json.dumps(content, indent=1, ensure_ascii=False)
            # A file's name need not be Unicode, and this writes its odd bytes as JSON's escapes.
            (self.folder / name).write_text(text + "\n", "utf-8", "backslashreplace")

    @property
    def shared_label_names(self) -> list[str] | None:
        """The classes as others may know them: a label that few rows have tells of those rows."""
        if self.label_names is None:
            return None
        numbered = enumerate(self.label_names)
        return [f"LABEL_{i}" if i in self.rare_classes else name for i, name in numbered]

    @property
    def lacks_names(self) -> bool:
        """Whether some of `label_names` only stand in for names that stayed with the data."""
        return bool(self.rare_classes) and self.label_names == self.shared_label_names

    @property
    def tensor_names(self) -> list[str]:
        return list(next(iter(self.splits.values()))["tensors"])

    def has_tensors(self, split: str) -> bool:
        """False also in a cloud that was given the manifest alone."""
        return split in self.splits and (self.folder / self.splits[split]["file"]).is_file()

    def is_whole(self) -> bool:
        """Whether the tensor files are all here, and as they were written."""
        return all(
            self.has_tensors(name) and cache.file_digest(self.folder / s["file"]) == s["sha256"]
            for name, s in self.splits.items()
        )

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
