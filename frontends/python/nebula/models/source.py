"""What the commands need of a model, whichever form it came in."""

import shutil
from pathlib import Path
from typing import Protocol

from nebula.models import hub

GRAPH_FILE = "model.onnx"
FACTORS_FILE = "adapter.safetensors"  # of `model.adapter`, where the compiler looks for them
WEIGHTS_FILE, INDEX_FILE = hub.SAFETENSORS_FILES

_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template*"),
    *("vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken"),
    *("*_vocab.json", "tekken.json"),
)


class ModelSource(Protocol):
    @property
    def graph(self) -> Path:
        """The ONNX file that the compiler takes."""

    def digest(self) -> str:
        """Identifies the graph and its starting weights by content."""


def tokenizer_files(folder: Path) -> list[Path]:
    """Not the backups and scripts that are named alike."""
    return [
        file for file in hub.description_files(folder) if any(map(file.match, _TOKENIZER_FILES))
    ]


def copy_tokenizer(source: Path, out: Path) -> None:
    for file in tokenizer_files(source):
        shutil.copyfile(file, out / file.name)
