"""Scores a merged model before it is written, holding one of its weights at a time."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nebula import console, processes
from nebula.data.manifest import Manifest
from nebula.export import huggingface, lazy_network
from nebula.export.rounding import NARROW_TYPES
from nebula.export.verification import TrainedModel
from nebula.job import Job
from nebula.tasks import task_of
from nebula.tasks.own_loss import OwnLoss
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
    groups = groups_of(model.job, data)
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


def groups_of(job: Job, data: Manifest) -> list[slice]:
    """The evaluation rows, as many at a time as should go through the model."""
    split = data.splits["eval"]
    tokens = max(math.prod(tensor["shape"][1:]) for tensor in split["tensors"].values())
    is_by_batch = isinstance(task := task_of(job), OwnLoss) and task.sees_whole_batch
    size = job.train.batch_size if is_by_batch else max(1, _GROUP_TOKENS // tokens)
    return [
        slice(first, min(first + size, split["rows"])) for first in range(0, split["rows"], size)
    ]


def _score(
    model: TrainedModel, data: Manifest, dtype: str, groups: Sequence[slice]
) -> Iterator[Scores]:
    """The scores so far, after each group."""
    import torch

    task, run = task_of(model.job), lazy_network.runner(model, dtype)
    if isinstance(task, OwnLoss):
        start = lazy_network.runner(lazy_network.untrained(model))
        so_far = task.scores(task.measure(model.job, data), data, groups, run, start)
        for rows, (means, _) in zip(groups, so_far, strict=True):
            yield {"rows": rows.stop, **means}
        return
    totals = Totals.of(model.job)
    for rows in groups:
        arrays = {name: data.tensor("eval", name, rows) for name in task.graph_inputs(data)}
        inputs = {name: torch.from_numpy(array.astype(np.int64)) for name, array in arrays.items()}
        logits = run(partial(task.logits, inputs=inputs)).numpy()
        for row, labels in zip(logits, data.tensor("eval", "labels", rows), strict=True):
            totals.add(row, labels)
        means = totals.means()
        yield {"rows": rows.stop, **means, **task.loss_scores(means["loss"])}
