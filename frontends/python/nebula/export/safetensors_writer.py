"""Writes safetensors files a piece at a time; the safetensors package takes all at once."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.models.source import INDEX_FILE, WEIGHTS_FILE
from nebula.models.tensor_layout import numpy_type

MOST_SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class LazyTensor:
    dtype: str  # as the format names it, such as "F32"
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[NDArray[Any]]]  # in order along the first axis

    @property
    def width(self) -> int:
        return int(np.dtype(numpy_type(self.dtype)).itemsize)

    @property
    def length(self) -> int:
        return math.prod(self.shape) * self.width


def write(file: Path, tensors: Mapping[str, LazyTensor]) -> None:
    # For each tensor to be aligned, those of wider types must come first.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].width))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered.items():
        offsets = [end, end := end + tensor.length]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in ordered.values():
            for piece in tensor.pieces():
                stream.write(piece.tobytes())


def write_shards(folder: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Writes model.safetensors or, for a large model, its shards and their index."""
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.length > room:
            shards.append({})
            room = MOST_SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.length
    if len(shards) <= 1:
        write(folder / WEIGHTS_FILE, tensors)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write(folder / file, shard)
        files |= dict.fromkeys(shard, file)
    total = sum(tensor.length for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
