"""Writes examples as one padded safetensors file, in constant memory.

A tensor's width and type are known only after its last row, so rows go first to temporary files,
unpadded, and are padded and narrowed from there.
"""

import hashlib
import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

IGNORED = -100  # the label of a position that has none, as in PyTorch
_INTEGER_TYPES = {"U8": "<u1", "I8": "<i1", "I16": "<i2", "I32": "<i4"}
_CHUNK_ROWS = 512

Tensors = Mapping[str, int | Sequence[int] | Sequence[float]]


@dataclass(frozen=True)
class TensorLayout:
    """How one tensor's rows are joined."""

    axis: str | None = None  # the symbolic axis along which rows differ in length, if any
    padding: int = 0
    real: bool = False


class _Spill:
    """The rows of one tensor, end to end."""

    def __init__(self, layout: TensorLayout, values: IO[bytes], lengths: IO[bytes]) -> None:
        self.layout = layout
        self._values = values
        self._lengths = lengths
        self._type = np.dtype("<f4" if layout.real else "<i4")
        self._scalar = False
        self._extremes: set[int] = set()
        self.histogram: Counter[int] = Counter()

    def extend(self, rows: Sequence[Any]) -> None:
        self._scalar = isinstance(rows[0], int)
        lengths = [1] * len(rows) if self._scalar else [len(row) for row in rows]
        values = np.fromiter(rows if self._scalar else itertools.chain(*rows), self._type)
        self._values.write(values.tobytes())
        self._lengths.write(np.array(lengths, "<i4").tobytes())
        self.histogram.update(lengths)
        if not self.layout.real:
            kept = values[values != IGNORED]
            self._extremes |= {IGNORED} if kept.size < values.size else set()
            self._extremes |= {int(kept.min()), int(kept.max())} if kept.size else set()

    def describe(self) -> dict[str, Any]:
        shape = [self.histogram.total(), *([] if self._scalar else [max(self.histogram)])]
        if self.layout.real:
            return {"dtype": "F32", "shape": shape}
        values = self._extremes | ({self.layout.padding} if len(self.histogram) > 1 else set())
        dtype = next(
            name
            for name, code in _INTEGER_TYPES.items()
            if np.iinfo(code).min <= min(values) and max(values) <= np.iinfo(code).max
        )
        values.discard(IGNORED)
        return {"dtype": dtype, "shape": shape, "min": min(values), "max": max(values)}

    def stored_type(self) -> np.dtype[Any]:
        return np.dtype(_INTEGER_TYPES.get(self.describe()["dtype"], "<f4"))

    def padded_chunks(self) -> Iterator[bytes]:
        self._values.seek(0)
        self._lengths.seek(0)
        positions, stored = np.arange(max(self.histogram)), self.stored_type()
        while raw := self._lengths.read(4 * _CHUNK_ROWS):
            used = positions < np.frombuffer(raw, "<i4")[:, None]
            chunk = np.full(used.shape, self.layout.padding, self._type)
            chunk[used] = np.frombuffer(self._values.read(4 * int(used.sum())), self._type)
            yield chunk.astype(stored).tobytes()


def write_split(
    path: Path, layouts: Mapping[str, TensorLayout], examples: Iterable[Tensors]
) -> dict[str, Any] | None:
    """Returns the split's entry for the manifest, or None and no file if there are no examples."""
    axes = {layout.axis: name for name, layout in layouts.items() if layout.axis}
    with ExitStack() as stack:

        def spill(layout: TensorLayout) -> _Spill:
            files = (stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in "ab")
            return _Spill(layout, *files)

        spills = {name: spill(layout) for name, layout in layouts.items()}
        spills |= {f"lengths.{axis}": spill(TensorLayout()) for axis in axes}
        rows, remaining = 0, iter(examples)
        while chunk := list(itertools.islice(remaining, _CHUNK_ROWS)):
            rows += len(chunk)
            columns: dict[str, list[Any]] = {name: [e[name] for e in chunk] for name in layouts}
            for axis, name in axes.items():
                columns[f"lengths.{axis}"] = [len(row) for row in columns[name]]
            for name, column in columns.items():
                spills[name].extend(column)
        if rows == 0:
            return None
        return {
            "file": path.name,
            "rows": rows,
            "sha256": _write_file(path, spills),
            "tensors": {name: spill.describe() for name, spill in spills.items()},
            "lengths": {
                axis: {str(length): n for length, n in sorted(spills[name].histogram.items())}
                for axis, name in axes.items()
            },
        }


def _write_file(path: Path, spills: Mapping[str, _Spill]) -> str:
    # Widest type first, so that every tensor is aligned in a mapping of the file.
    names = sorted(spills, key=lambda name: -spills[name].stored_type().itemsize)
    header, offset = {}, 0
    for name in names:
        dtype, shape = (spills[name].describe()[key] for key in ("dtype", "shape"))
        end = offset + int(np.prod(shape)) * spills[name].stored_type().itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    chunks = (chunk for name in names for chunk in spills[name].padded_chunks())
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in itertools.chain([len(text).to_bytes(8, "little"), text], chunks):
            file.write(chunk)
            digest.update(chunk)
    return digest.hexdigest()
