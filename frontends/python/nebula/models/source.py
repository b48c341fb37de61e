"""What the commands need of a model, whichever form it came in."""

import shutil
from pathlib import Path
from typing import Protocol

from nebula.models.trained_weights import TrainedWeights

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.safetensors"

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

    def write(self, trained: TrainedWeights, out: Path) -> None:
        """Fills the empty folder `out` with the model in the form it came in."""


def copy_tokenizer(source: Path, out: Path) -> None:
    for pattern in _TOKENIZER_FILES:
        for file in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(file, out / file.name)
