"""Writes a Hugging Face folder in its source's own form, so that it loads wherever that does."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nebula import processes
from nebula.export import safetensors_writer
from nebula.export.rounding import NARROW_TYPES, round_fairly
from nebula.export.safetensors_writer import LazyTensor
from nebula.export.text_settings import write_json
from nebula.export.trained_weights import Array
from nebula.export.verification import TrainedModel
from nebula.models.source import WEIGHTS_FILE
from nebula.models.source_form import SourceForm
from nebula.models.source_head import BINARY_CLASSES_KEY
from nebula.models.start_record import StartRecord
from nebula.models.starting_weights import Drawn
from nebula.models.tensor_layout import FLOATS, numpy_type

# Keys that send a loader to code or weights that the source has, and that did not train.
_SOURCE_ONLY_KEYS = ("auto_map", "quantization_config", "transformers_weights")
_PIECE_VALUES = 1 << 22


def write(model: TrainedModel, out: Path, dtype: str = "F32") -> None:
    form = SourceForm.load(model.graph.parent)
    config = _patched(form.config, config_changes(model))
    write_json(out / "config.json", _in_type(config, NARROW_TYPES.get(dtype, "float32")))
    # transformers 5 ties some families whatever they say, and 4 then looks for the matrix itself.
    is_untied = form.config.get("tie_word_embeddings") is False
    output = form.output_weight or ""
    repeated = [output] if is_untied and output in form.stored_as else []
    stored = {}
    for name, tensor in tensors(model, dtype).items():
        for alias in [name, *(alias for alias in repeated if form.stored_as[alias] == name)]:
            stored[form.file_names[alias] if form.file_names else alias] = tensor
    if form.file_names is None:
        safetensors_writer.write(out / WEIGHTS_FILE, stored)
        processes.call_isolated(restore_layout, out)
    else:
        safetensors_writer.write_shards(out, stored)


def source_type(model: TrainedModel) -> str:
    """That of most of the starting model's values, if it has 16 bits. Otherwise F32."""
    counts = Counter[str]()
    for extent in model.start.extents.values():
        counts[extent.dtype] += math.prod(extent.shape)
    usual = counts.most_common(1)[0][0]
    return usual if usual in NARROW_TYPES else "F32"


def tensors(model: TrainedModel, dtype: str = "F32") -> dict[str, LazyTensor]:
    """The weights after training, with LoRA merged in. Only matrices are narrowed to `dtype` where
    the source has them wider."""
    model.weights.check_names(model.start.extents)
    found = {}
    for name, it in model.start.extents.items():
        own = dtype if len(it.shape) > 1 or it.dtype == dtype else "F32"
        own = own if it.dtype in FLOATS else it.dtype
        found[name] = LazyTensor(own, it.shape, partial(_pieces, model, name, own))
    return found


def config_changes(model: TrainedModel) -> dict[str, Any]:
    """How the starting model's configuration differs from its source's."""
    changes = dict(StartRecord.load(model.graph.parent).config_changes)

    def true(name: str) -> str:
        return model.true_names.get(name, name)

    if "id2label" in changes:
        changes["id2label"] = {index: true(name) for index, name in changes["id2label"].items()}
        changes["label2id"] = {name: int(index) for index, name in changes["id2label"].items()}
    if names := changes.get(BINARY_CLASSES_KEY):
        changes[BINARY_CLASSES_KEY] = list(map(true, names))
    return changes


def head_settings(model: TrainedModel) -> dict[str, Any]:
    """Arguments for `from_pretrained` that give the source this model's head."""
    own = ("architectures", BINARY_CLASSES_KEY)
    return {key: value for key, value in config_changes(model).items() if key not in own}


def _pieces(model: TrainedModel, name: str, dtype: str) -> Iterator[Array]:
    """Only a weight that trained in full, or was drawn, is ever in memory as a whole."""
    start, trained = model.start, model.weights
    shape = start.extents[name].shape
    if name not in trained.replaced and not start.can_read(name):
        raise model.job.error(
            "model.source", f"the export needs {name} of the source's weights, which are not here"
        )
    is_whole = not shape or name in trained.replaced or isinstance(start.sources.get(name), Drawn)
    step = max(1, _PIECE_VALUES // max(1, math.prod(shape[1:])))
    for first in [0] if is_whole else range(0, shape[0], step):
        rows = slice(None) if is_whole else slice(first, first + step)
        original = partial(start.read, name, rows)
        values = trained.value(name, shape, original, rows) if name in trained else original()
        if dtype in NARROW_TYPES and name in trained:
            yield round_fairly(np.asarray(values, np.float32), dtype, f"{name} {first}")
        else:
            yield np.asarray(values).astype(numpy_type(dtype), copy=False)


def _patched(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    # A count of classes would override their names.
    stale = ("num_labels", "_num_labels") if "id2label" in changes else ()
    kept = {key: value for key, value in config.items() if key not in (*stale, *_SOURCE_ONLY_KEYS)}
    return {**kept, **changes}


def _in_type(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """A loader rounds to the type that the configuration states, so that must be the weights'."""
    nested = {
        key: _in_type(value, dtype)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    types = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    return {**config, **nested, **types}


def restore_layout(folder: Path) -> None:
    """Has transformers undo the splitting and joining of weights that it did to load them."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file
    from transformers.core_model_loading import revert_weight_conversion

    (architecture,) = json.loads((folder / "config.json").read_bytes())["architectures"]
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = getattr(transformers, architecture)(config)
    weights = revert_weight_conversion(model, load_file(folder / WEIGHTS_FILE))
    copies = {name: weight.contiguous().clone() for name, weight in weights.items()}
    (folder / WEIGHTS_FILE).unlink()
    save_file(copies, folder / WEIGHTS_FILE, metadata={"format": "pt"})
