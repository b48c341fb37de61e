"""Where each tensor lies in a safetensors file, which the safetensors package does not tell."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Extent:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int


def extents(file: Path) -> dict[str, Extent]:
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    return {
        name: Extent(tensor["dtype"], tuple(tensor["shape"]), start + begin, end - begin)
        for name, tensor in header.items()
        for begin, end in [tensor["data_offsets"]]
    }
