"""Has transformers load a checkpoint of hollow tensors, to learn which weight each one becomes.

So its renaming, tying and reports are the real ones, and no value is read. Each tensor carries a
number of its own, by which it is found again in the model.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nebula.models import source_form, tensor_layout
from nebula.models.pytorch_hollow import hollow
from nebula.models.pytorch_tracing import stored_names
from nebula.models.shards import Shards, Stored
from nebula.models.starting_weights import Drawn, Source

# No weight that transformers initialises is this large.
_FIRST_MARK = 1 << 20
_ROWS_AT_ONCE = 1024


@dataclass
class Opened:
    model: Any
    report: dict[str, Any]  # transformers' own, of the weights that did not fit
    sources: dict[str, Source]  # of the hollow parameters, by their stored names


def open_hollow(skeleton: Any, shards: Shards, options: Mapping[str, Any]) -> Opened | None:
    """`skeleton` is the model on the meta device. None if transformers must split, join or
    convert the tensors to load them, so that no weight is simply one of the files'."""
    known = {*tensor_layout.FLOATS, *tensor_layout.INTEGERS}
    if any(stored.extent.dtype not in known for stored in shards.tensors.values()):
        return None
    marks = _choose_marks(skeleton, shards)
    state = {
        key: hollow(it.extent.shape, marks[key]) if key in marks else _read(shards, it)
        for key, it in shards.tensors.items()
    }
    model, report = type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=state, **options
    )
    if source_form.file_names(model) is None:
        return None

    marked = {mark: shards.tensors[key] for key, mark in marks.items()}
    tensors, sources = model.state_dict(keep_vars=True), dict[str, Source]()
    for name in dict.fromkeys(stored_names(model).values()):
        tensor = tensors[name]
        first = float(tensor[(0,) * tensor.dim()].item()) if tensor.numel() else 0.0
        if not _FIRST_MARK / 2 <= abs(first) < _FIRST_MARK * 4:
            continue
        if not (stored := marked.get(first)) or stored.extent.shape != tuple(tensor.shape):
            return None
        if isinstance(tensor, torch.nn.Parameter) and stored.extent.dtype != "F64":
            sources[name], tensor.data = stored, hollow(tensor.shape)
        else:
            tensor.data = _read(shards, stored).to(tensor.dtype)
    return Opened(model, report, sources)


def fill(
    model: Any, sources: Mapping[str, Source], shards: Shards | None, names: Collection[str]
) -> None:
    """Gives those of `names` that are hollow their values."""
    for name in sources.keys() & names:
        source, weight = sources[name], model.get_parameter(name)
        if isinstance(source, Drawn):
            weight.data = torch.from_numpy(source.draw.values(weight.shape))
        elif shards:
            weight.data = _read(shards, source)


def _read(shards: Shards, stored: Stored) -> Any:
    values = shards.read(stored)
    is_float = stored.extent.dtype in tensor_layout.FLOATS
    return torch.from_numpy(values.astype(np.float32) if is_float else values)


def _choose_marks(skeleton: Any, shards: Shards) -> dict[str, float]:
    """transformers ties two weights that the files both have only if their values are equal. So
    tensors that may be such twins are read, and share a mark if they are."""
    floats = {k: it for k, it in shards.tensors.items() if it.extent.dtype in tensor_layout.FLOATS}
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    shapes = {tuple(skeleton.get_parameter_or_buffer(name).shape) for name in tied}
    counts = Counter(stored.extent.shape for stored in floats.values())
    numbers: dict[str, int] = {}
    marks = {}
    for key, stored in floats.items():
        may_be_twin = stored.extent.shape in shapes and counts[stored.extent.shape] > 1
        content = _digest(shards, stored) if may_be_twin else f"tensor {key}"
        marks[key] = float(_FIRST_MARK + numbers.setdefault(content, len(numbers)))
    return marks


def _digest(shards: Shards, stored: Stored) -> str:
    digest = hashlib.sha256(repr(stored.extent.shape).encode())
    for start in range(0, stored.extent.shape[0] if stored.extent.shape else 1, _ROWS_AT_ONCE):
        rows = shards.read(stored, slice(start, start + _ROWS_AT_ONCE))
        digest.update(rows.astype(np.float32).tobytes())
    return digest.hexdigest()
