"""Writes a safetensors file one tensor at a time; the safetensors package takes all at once."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LazyTensor:
    dtype: str  # as the format names it, such as "F32"
    shape: tuple[int, ...]
    length: int
    read: Callable[[], bytes]


def write(file: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """For each tensor to be aligned, those of wider types must come first."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.length]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            stream.write(tensor.read())
