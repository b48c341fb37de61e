"""Traces a PyTorch model whose weights take no memory and whose products take no time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from nebula.data.manifest import Manifest
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import (
    pytorch_export,
    pytorch_heads,
    pytorch_loading,
    pytorch_structure,
    source_head,
)
from nebula.models.heads import Head
from nebula.models.source import WEIGHTS_FILE
from nebula.tasks import task_of


def _is_hollow(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.stride() == (0, 0) and value.is_floating_point()
    )


class _SkipWeights(TorchDispatchMode):  # type: ignore[misc]
    """Answers each op that would read a hollow matrix with zeros of the right shape."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or not any(map(_is_hollow, args)):
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        shapes = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), shapes)


def export(job: Job, manifest: Manifest, head: Head, source: Path, out: Path) -> None:
    task = task_of(job)

    def logits(model: Any, inputs: dict[str, Any]) -> Any:
        with _SkipWeights():
            return task.logits(model, inputs)

    signature = pytorch_export.Signature(task.graph_inputs(manifest), logits)
    try:
        model = _build(task.auto_class, head.settings, source)
        pytorch_structure.check(job, model)
        pytorch_structure.turn_off_layer_drop(model)
        names = pytorch_export.stored_names(model)
        weights = {
            names[name]: torch.zeros(()).expand(w.shape) for name, w in model.named_parameters()
        }
        _write_holes(weights, out / WEIGHTS_FILE)
        has_task_head = job.model.init != "random" and source_head.kind_of(task.auto_class)
        own = pytorch_heads.head_weights(model) if has_task_head else []
        pytorch_export.export_shapes(model, signature, weights, out, own)
    except InputError:
        raise
    except Exception as failure:  # Tracing runs model code, which may raise anything.
        cause = str(failure).strip().partition("\n")[0]
        raise job.error(
            "model.source", f'cannot trace "{job.model.source}" without its weights: {cause}'
        ) from failure


def _build(class_name: str, settings: Mapping[str, Any], source: Path) -> Any:
    """Only the parameters are left out. Buffers, such as rotary tables, keep their values."""

    def leave_out(module: Any, name: str, weight: Any) -> Any:
        return (
            None if weight.is_meta else torch.nn.Parameter(weight.to("meta"), weight.requires_grad)
        )

    config = pytorch_loading.read_config(source, settings)
    with torch.nn.modules.module.register_module_parameter_registration_hook(leave_out):
        return pytorch_loading.from_config(class_name, config)


def _write_holes(weights: Mapping[str, Any], file: Path) -> None:
    """All tensors lie over one hole in a sparse file, which takes no room on the disk."""
    header = json.dumps(
        {
            name: {"dtype": "F32", "shape": weight.shape, "data_offsets": [0, weight.nbytes]}
            for name, weight in weights.items()
        }
    ).encode()
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(stream.tell() + max(weight.nbytes for weight in weights.values()))
