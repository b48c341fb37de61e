"""Where each tensor lies in a safetensors file, which the safetensors package does not tell."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
INTEGERS = {"BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "I16": np.int16}
INTEGERS |= {"I32": np.int32, "I64": np.int64}
_MOST_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Extent:
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int

    def read(self, file: Path, rows: slice = slice(None)) -> NDArray[Any]:
        """`rows` are of the first axis, if it has one."""
        dtype = np.dtype(numpy_type(self.dtype))
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        width = math.prod(self.shape[1:])
        offset = self.offset + start * width * dtype.itemsize
        values = np.fromfile(file, np.uint8, (stop - start) * width * dtype.itemsize, offset=offset)
        return values.view(dtype).reshape((stop - start, *self.shape[1:]) if self.shape else ())


def numpy_type(dtype: str) -> Any:
    return FLOATS.get(dtype) or INTEGERS[dtype]


def extents(file: Path) -> dict[str, Extent]:
    with file.open("rb") as stream:
        return parse(lambda _, count: stream.read(count), file.stat().st_size)


def parse(read: Callable[[int, int], bytes], size: int) -> dict[str, Extent]:
    """`read` takes an offset and a count. Raises ValueError if the file of `size` is not sound."""
    start = 8 + int.from_bytes(read(0, 8), "little")
    if start > min(size, _MOST_HEADER_BYTES):
        raise ValueError("it has no header")
    try:
        header = json.loads(read(8, start - 8))
        header.pop("__metadata__", None)
        found = {
            name: Extent(tensor["dtype"], tuple(tensor["shape"]), start + begin, end - begin)
            for name, tensor in header.items()
            for begin, end in [tensor["data_offsets"]]
        }
        for name, it in found.items():
            if it.offset < start or it.offset + it.length > size:
                raise ValueError(f"it ends before {name} does")
            is_known = it.dtype in FLOATS or it.dtype in INTEGERS
            if (
                is_known
                and it.length != math.prod(it.shape) * np.dtype(numpy_type(it.dtype)).itemsize
            ):
                raise ValueError(f"{name} has other bytes than its shape needs")
    except (AttributeError, KeyError, TypeError):
        raise ValueError("its header is malformed") from None
    return found
