"""What a job adds to its source before the first step: special tokens, and a PEFT adapter."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from nebula.export.descriptions import LORA_ROLES, TRANSPOSED_LORA_ROLES
from nebula.job import Job
from nebula.models import peft_loading, source_form, special_tokens
from nebula.models.pytorch_tracing import stored_names


@dataclass
class Additions:
    changed: set[str] = field(default_factory=set)  # weights that are no longer the source's
    factors: dict[str, Any] = field(default_factory=dict)  # by the names of their variables


def add(job: Job, model: Any, fill: Callable[[Collection[str]], None]) -> Additions:
    """`fill` gives hollow weights their values."""
    additions = Additions()
    if ids := special_tokens.new_ids(job):
        additions.changed |= _add_tokens(model, ids, fill)
    if job.model.adapter:
        special_tokens.check_adapter(job, Path(job.model.adapter))
        _add_adapter(job, Path(job.model.adapter), model, additions)
    return additions


def _add_tokens(model: Any, ids: range, fill: Callable[[Collection[str]], None]) -> set[str]:
    """A new token starts as the mean of the others, so that the model's output hardly moves."""

    def tables() -> dict[str, Any]:
        names, rows = stored_names(model), len(model.get_input_embeddings().weight)
        return {names[n]: it for n, it in model.named_parameters() if it.shape[:1] == (rows,)}

    fill(tables().keys())
    if ids.stop > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(ids.stop, mean_resizing=False)
    known = min(ids.start, len(model.get_input_embeddings().weight))
    for table in tables().values():
        mean = table.detach().numpy()[:known].mean(0, dtype="float64")
        table.data[ids.start : ids.stop] = torch.as_tensor(mean).float()
    return set(tables())


def _add_adapter(job: Job, folder: Path, model: Any, additions: Additions) -> None:
    def error(message: str) -> Exception:
        return job.error("model.adapter", f"{folder / peft_loading.WEIGHTS_FILE}: {message}")

    try:
        tensors = load_file(folder / peft_loading.WEIGHTS_FILE)
    except (OSError, SafetensorError) as failure:
        raise error(f"cannot be read ({failure})") from None
    names = stored_names(model)
    # Release 4 of transformers calls a weight what its files do.
    names |= {old: names[new] for new, old in (source_form.file_names(model) or {}).items()}
    for key, tensor in tensors.items():
        name, letter = key.removeprefix(f"{peft_loading.PREFIX}.").replace(".base_layer", ""), None
        for index, role in enumerate(LORA_ROLES):
            if name.endswith(f".{role}.weight"):
                name, letter = name.replace(f".{role}", ""), index
        if not (name := names.get(name, "")):
            raise error(f'"{job.model.source}" has no place for {key}; is that its base model?')
        weight = model.get_parameter_or_buffer(name)
        is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        wanted = list(weight.shape)
        if letter is not None:
            wanted = wanted[::-1] if is_transposed else wanted
            wanted[letter] = (job.model.lora or {})["rank"]
        if list(tensor.shape) != wanted:
            raise error(
                f"{key} is {list(tensor.shape)}, and this job's model needs {wanted}; give the "
                "adapter's own base model, classes and special tokens"
            )
        if letter is None:
            weight.data = tensor.to(weight.dtype)
            additions.changed.add(name)
        else:
            role = (TRANSPOSED_LORA_ROLES if is_transposed else LORA_ROLES)[letter]
            additions.factors[f"{name}.{role}"] = (
                (tensor.T if is_transposed else tensor).float().contiguous()
            )
    if not additions.factors:
        raise error("holds no LoRA factors")
    _check_classes(job, folder, model)


def _check_classes(job: Job, folder: Path, model: Any) -> None:
    """Only an adapter of ours says what its head's outputs mean."""
    record = folder / "nebula.json"
    head = json.loads(record.read_bytes()).get("head") if record.is_file() else None
    theirs, ours = (
        list((head or {}).get("id2label", {}).values()),
        list(model.config.id2label.values()),
    )
    if theirs and any(
        a != b for a, b in zip(theirs, ours, strict=False) if not b.startswith("LABEL_")
    ):
        raise job.error(
            "model.adapter",
            f"the adapter has the classes {theirs}, and the data {ours}; "
            "list the adapter's in data.label_names",
        )
