"""Writes a Hugging Face folder in its source's own form, so that it loads wherever that does."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nebula import processes
from nebula.export import safetensors_writer
from nebula.export.safetensors_writer import LazyTensor
from nebula.export.text_settings import write_json
from nebula.export.trained_weights import TrainedWeights
from nebula.export.verification import TrainedModel
from nebula.models import tensor_layout
from nebula.models.source import WEIGHTS_FILE
from nebula.models.source_form import SourceForm
from nebula.models.source_head import BINARY_CLASSES_KEY
from nebula.models.start_record import StartRecord
from nebula.models.tensor_layout import Extent

# Keys that send a loader to code or weights that the source has, and that did not train.
_SOURCE_ONLY_KEYS = ("auto_map", "quantization_config", "transformers_weights")


def write(model: TrainedModel, out: Path) -> None:
    form = SourceForm.load(model.graph.parent)
    write_json(out / "config.json", _patched(form.config, config_changes(model)))
    # transformers 5 ties some families whatever they say, and 4 then looks for the matrix itself.
    is_untied = form.config.get("tie_word_embeddings") is False
    output = form.output_weight or ""
    repeated = [output] if is_untied and output in form.stored_as else []
    stored = {}
    for name, tensor in tensors(model).items():
        for alias in [name, *(alias for alias in repeated if form.stored_as[alias] == name)]:
            stored[form.file_names[alias] if form.file_names else alias] = tensor
    safetensors_writer.write(out / WEIGHTS_FILE, stored)
    if form.file_names is None:
        processes.call_isolated(restore_layout, out)


def tensors(model: TrainedModel) -> dict[str, LazyTensor]:
    """The weights after training, with LoRA merged in, in the starting model's order."""
    file = model.graph.with_name(WEIGHTS_FILE)
    extents = sorted(tensor_layout.extents(file).items(), key=lambda item: item[1].offset)
    model.weights.check_names(name for name, _ in extents)
    return {
        name: LazyTensor(
            it.dtype, it.shape, it.length, partial(_read, file, name, it, model.weights)
        )
        for name, it in extents
    }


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


def _read(file: Path, name: str, extent: Extent, trained: TrainedWeights) -> bytes:
    def original() -> bytes:
        with file.open("rb") as stream:
            stream.seek(extent.offset)
            return stream.read(extent.length)

    if name not in trained:
        return original()
    values = trained.value(
        name, extent.shape, lambda: np.frombuffer(original(), "<f4").reshape(extent.shape)
    )
    return values.astype("<f4", copy=False).tobytes()


def _patched(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    # A count of classes would override their names.
    stale = ("num_labels", "_num_labels") if "id2label" in changes else ()
    kept = {key: value for key, value in config.items() if key not in (*stale, *_SOURCE_ONLY_KEYS)}
    return _in_float32({**kept, **changes})


def _in_float32(config: Mapping[str, Any]) -> dict[str, Any]:
    """Loading in the source's half precision would round most of a short run's updates away."""
    nested = {
        key: _in_float32(value)
        for key, value in config.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    types = {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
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
