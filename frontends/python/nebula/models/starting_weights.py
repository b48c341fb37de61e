"""The values of an exported starting model, wherever they lie.

The export's own model.safetensors has only those that are neither in one of the source's shards nor
drawn from a seed. The others it names: in sources.json for us, and in the graph for the compiler.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.models import tensor_layout
from nebula.models.draws import Draw, Stream
from nebula.models.shards import Shard, Shards, Stored
from nebula.models.source import WEIGHTS_FILE
from nebula.models.tensor_layout import Extent

_FILE = "sources.json"


@dataclass(frozen=True)
class Drawn:
    draw: Draw
    extent: Extent  # for its type and shape


Source = Stored | Drawn


def save(sources: Mapping[str, Source], out: Path) -> None:
    (out / _FILE).write_text(json.dumps({name: asdict(it) for name, it in sources.items()}))


def for_compiler(source: Source) -> dict[str, Any]:
    """An entry of the metadata `nebula.sources`."""
    if isinstance(source, Stored):
        shard = source.shard
        file = {"file": shard.name, "file_bytes": shard.size, "file_sha256": shard.sha256}
        return {**file, "offset": source.extent.offset}
    return {
        "is_normal": source.draw.distribution == "normal",
        "parameters": source.draw.parameters,
        "generator": Stream(source.draw.key).generator(),
        "zero_row": source.draw.zero_row,
    }


class StartingWeights:
    """By their names in the graph. Tied weights have one."""

    def __init__(self, folder: Path, shards: Shards | None) -> None:
        self._file, self._shards = folder / WEIGHTS_FILE, shards
        listed = json.loads((folder / _FILE).read_bytes())
        self.sources = {name: _parse(entry) for name, entry in listed.items()}

    @cached_property
    def extents(self) -> dict[str, Extent]:
        return {name: source.extent for name, source in self.sources.items()} | self._own

    @cached_property
    def _own(self) -> dict[str, Extent]:
        return tensor_layout.extents(self._file)

    def can_read(self, name: str) -> bool:
        """False for a pretrained weight of a model that is known only by its shapes."""
        return bool(self._shards) or not isinstance(self.sources.get(name), Stored)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """Floats come as float32."""
        source, extent = self.sources.get(name), self.extents[name]
        if isinstance(source, Drawn):
            return source.draw.values(extent.shape)[rows]
        if source and self._shards:
            values = self._shards.read(source, rows)
        else:
            values = self._own[name].read(self._file, rows)
        return values.astype(np.float32) if extent.dtype in tensor_layout.FLOATS else values


def _parse(entry: Mapping[str, Any]) -> Source:
    extent = Extent(**entry["extent"] | {"shape": tuple(entry["extent"]["shape"])})
    if "shard" in entry:
        return Stored(Shard(**entry["shard"]), extent)
    return Drawn(Draw(**entry["draw"]), extent)
