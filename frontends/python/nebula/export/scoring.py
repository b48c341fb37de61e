"""Scores a merged model before it is written, holding one of its weights at a time."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nebula import console, processes
from nebula.data.manifest import Manifest
from nebula.export import huggingface
from nebula.export.rounding import NARROW_TYPES
from nebula.export.safetensors_writer import LazyTensor
from nebula.export.verification import TrainedModel
from nebula.tasks import task_of
from nebula.tasks.totals import Totals

# Rows go through the model in groups of about this many tokens, each of which reads all weights.
_GROUP_TOKENS = 1024
# Some minutes of a small machine.
_MOST_OPERATIONS = 2e13
_MOST_RISE = 0.005

Scores = dict[str, Any]


class Verdict(NamedTuple):
    dtype: str
    scores: Scores | None = None  # only after a run on quantized weights


def judge(
    model: TrainedModel, find_data: Callable[[], Manifest | None], dtype: str | None
) -> Verdict:
    """Chooses the type unless `dtype` is given. `find_data` looks for the evaluation rows."""
    chosen = dtype or huggingface.source_type(model)
    tries_type = not dtype and chosen in NARROW_TYPES
    if not (tries_type or model.job.model.quantize) or not (data := find_data()):
        return Verdict(chosen)
    with console.working("Scoring the merged model"):
        if sys.modules.get("torch"):
            return _judge(model, data, chosen, tries_type)
        return processes.call_isolated(_judge, model, data, chosen, tries_type)


def _judge(model: TrainedModel, data: Manifest, dtype: str, tries_type: bool) -> Verdict:
    groups = _groups(data)
    parameters = sum(math.prod(extent.shape) for extent in model.start.extents.values())
    affordable = max(1, int(_MOST_OPERATIONS / (2 * parameters * _GROUP_TOKENS)))
    groups = groups[: affordable if model.job.model.quantize else 1]
    scores = _score(model, data, dtype, groups)
    first = next(scores)
    if tries_type:
        exact = _score(model, data, "F32", groups)
        if not first["loss"] <= (1 + _MOST_RISE) * (reference := next(exact))["loss"]:
            console.say(
                f"In {NARROW_TYPES[dtype]} the loss of {first['rows']} evaluation rows would be "
                f"{first['loss']:.4g}, not {reference['loss']:.4g}, so the model is in float32."
            )
            dtype, scores, first = "F32", exact, reference
    return Verdict(dtype, [first, *scores][-1] if model.job.model.quantize else None)


def _groups(data: Manifest) -> list[slice]:
    split = data.splits["eval"]
    tokens = max(math.prod(tensor["shape"][1:]) for tensor in split["tensors"].values())
    size = max(1, _GROUP_TOKENS // tokens)
    return [
        slice(first, min(first + size, split["rows"])) for first in range(0, split["rows"], size)
    ]


def _score(
    model: TrainedModel, data: Manifest, dtype: str, groups: Sequence[slice]
) -> Iterator[Scores]:
    """The scores so far, after each group."""
    import torch

    from nebula.models import pytorch_hollow, pytorch_loading

    task, totals = task_of(model.job), Totals.of(model.job)
    config = pytorch_loading.read_config(model.graph.parent, {})
    network = pytorch_hollow.build(partial(pytorch_loading.from_config, task.auto_class, config))
    readers = _attach(
        pytorch_hollow.replace_meta(network).eval(), huggingface.tensors(model, dtype)
    )
    for rows in groups:
        arrays = {name: data.tensor("eval", name, rows) for name in task.graph_inputs(data)}
        inputs = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
        with torch.no_grad(), pytorch_hollow.ReadOnUse(readers):
            logits = task.logits(network, inputs).numpy()
        for row, labels in zip(logits, data.tensor("eval", "labels", rows), strict=True):
            totals.add(row, labels)
        means = totals.means()
        yield {"rows": rows.stop, **means, **task.loss_scores(means["loss"])}


def _attach(network: Any, tensors: Mapping[str, LazyTensor]) -> dict[int, Any]:
    """Gives the small tensors their values. Returns a reader for each of the others."""
    import torch

    from nebula.models.pytorch_hollow import is_hollow_matrix

    def read(tensor: LazyTensor, dtype: Any) -> Any:
        values = torch.empty(tensor.shape, dtype=dtype)
        flat, filled = values.numpy().reshape(-1), 0
        for piece in tensor.pieces():
            flat[filled : filled + piece.size] = piece.reshape(-1)
            filled += piece.size
        return values

    state, readers = network.state_dict(keep_vars=True), {}
    for name, tensor in tensors.items():
        if is_hollow_matrix(state[name]):
            readers[id(state[name])] = partial(read, tensor, torch.float32)
        else:
            state[name].data = read(tensor, state[name].dtype)
    return readers
