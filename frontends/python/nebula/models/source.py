"""What the commands need of a model, whichever form it came in."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from nebula.errors import InputError

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.safetensors"

Weights = Mapping[str, NDArray[Any]]

_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template*"),
    *("vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken"),
)


class ModelSource(Protocol):
    @property
    def graph(self) -> Path:
        """The ONNX file that the compiler takes."""

    def digest(self) -> str:
        """Identifies the graph and its starting weights by content."""

    def write(self, trained: Weights, out: Path) -> None:
        """Fills the empty folder `out` with the model in the form it came in."""


def copy_tokenizer(source: Path, out: Path) -> None:
    for pattern in _TOKENIZER_FILES:
        for file in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(file, out / file.name)


def check_fits(name: str, trained: NDArray[Any], shape: Sequence[int] | None) -> None:
    """`shape` is that of the model's weight `name`, if it has one."""
    if shape is None or tuple(shape) != trained.shape:
        found = "no such weight" if shape is None else f"one of shape {list(shape)}"
        raise InputError(
            f"the run trained {name} of shape {list(trained.shape)}, but the job's model has "
            f"{found}; give the job and the --set options that the run was compiled with"
        )
