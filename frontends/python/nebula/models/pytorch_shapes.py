"""A model known from its config.json alone: enough to plan it, or to write its adapter."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nebula.job import Job
from nebula.models import (
    heads,
    pytorch_additions,
    pytorch_export,
    pytorch_heads,
    pytorch_hollow,
    pytorch_loading,
    pytorch_structure,
    source_head,
)
from nebula.models.pytorch_loading import Loaded
from nebula.models.pytorch_tracing import stored_names
from nebula.models.shards import Shard, Stored
from nebula.models.source import WEIGHTS_FILE
from nebula.models.start_record import StartRecord
from nebula.models.tensor_layout import Extent

_TYPE_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16"}


def load(job: Job, class_name: str, head: heads.Head, source: Path) -> Loaded:
    """Its weights name a shard that does not exist, of the type that the configuration states."""
    with pytorch_loading.explaining(job):
        config = pytorch_loading.read_config(source, head.settings)
        is_pretrained = job.model.init != "random"
        stored = config.dtype if is_pretrained and config.dtype in _TYPE_NAMES else torch.float32
        model = pytorch_hollow.build(partial(pytorch_loading.from_config, class_name, config))
        pytorch_structure.check(job, pytorch_hollow.replace_meta(model))

        added = pytorch_additions.add(job, model, partial(_fill_with_zeros, model))
    names, extents, end = stored_names(model), {}, 0
    for name, weight in model.named_parameters():
        length = weight.numel() * stored.itemsize
        extents[names[name]] = Extent(_TYPE_NAMES.get(stored, "F32"), weight.shape[:], end, length)
        end += length
    shard = Shard(WEIGHTS_FILE, end, "0" * 64)
    sources = {name: Stored(shard, extent) for name, extent in extents.items()}
    has_task_head = is_pretrained and source_head.kind_of(class_name)
    loaded = Loaded(
        model,
        replace(expected_record(job, class_name, head), fresh=sorted(added.changed)),
        pytorch_heads.head_weights(model) if has_task_head else [],
        pytorch_export.Weights(sources, are_hollow=True),
        added.factors,
    )
    pytorch_loading.complete(job, loaded, head, source)
    return loaded


def _fill_with_zeros(model: Any, names: Collection[str]) -> None:
    for weight in map(model.get_parameter, names):
        weight.data = torch.zeros(weight.shape)


def expected_record(job: Job, class_name: str, head: heads.Head) -> StartRecord:
    """What loading the model would say of its head, if config.json is true to the weights."""
    expected = StartRecord()
    if source_head.kind(heads.read_config(job)):
        expected.remark_on(head)
    elif job.model.init != "random" and source_head.kind_of(class_name):
        expected.notes.append(heads.absence_note(job))
    return expected
