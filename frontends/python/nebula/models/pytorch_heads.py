"""Finds the head of a PyTorch model, and makes it what `heads.choose` decided."""

from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from nebula.models.heads import Head


def head_weights(model: Any) -> list[str]:
    """The weights that the task's class adds to the family's base model."""
    if model.base_model is not model:
        body = {id(weight) for weight in model.base_model.parameters()}
        return [name for name, weight in model.named_parameters() if id(weight) not in body]
    # Some classes, such as T5's, hold the base model's parts themselves.
    with torch.device("meta"):
        base = transformers.AutoModel.from_config(type(model.config)(**model.config.to_dict()))
    parts = {name.partition(".")[0] for name in base.state_dict()}
    return [name for name, _ in model.named_parameters() if name.partition(".")[0] not in parts]


def pooler_weights(model: Any) -> list[str]:
    """BERT's pooler lies in the base model, but only the heads for whole texts have or use it."""
    pooler = getattr(model.base_model, "pooler", None)
    pooled = {id(weight) for weight in pooler.parameters()} if pooler else set()
    return [name for name, weight in model.named_parameters() if id(weight) in pooled]


def output_weights(model: Any) -> list[str]:
    """The weights of the head's last layer, which have a row for each output."""
    names = head_weights(model)
    layers = [name.rpartition(".")[0] for name in names]
    linear = [name for name in layers if isinstance(model.get_submodule(name), torch.nn.Linear)]
    last = [n for n in linear if model.get_submodule(n).out_features == model.config.num_labels][-1]
    return [name for name, layer in zip(names, layers, strict=True) if layer == last]


def fit(model: Any, head: Head, resized: bool, load_source: Callable[[], Any]) -> list[str]:
    """Returns the weights that now hold drawn values. `resized` says that the source's output
    layer had another size, so that `model` has a drawn one and only `load_source` the old."""
    if head.is_foreign:
        names = head_weights(model)
        _redraw(model, names)
        return names
    if not head.rows:
        return []
    names = output_weights(model)
    kept = {index: row for index, row in enumerate(head.rows) if row is not None}
    source = load_source() if resized and kept else model
    old = {name: source.get_parameter(name).detach().float().clone() for name in names}
    is_whole = len(kept) == len(head.rows)
    if not resized and not is_whole:
        _redraw(model, names)
    for name in names:
        model.get_parameter(name).data[list(kept)] = old[name][list(kept.values())]
    return [] if is_whole else names


def _redraw(model: Any, names: Collection[str]) -> None:
    """transformers initialises whatever it has not marked as loaded."""
    for name in names:
        model.get_parameter(name)._is_hf_initialized = False
        path = name.split(".")
        for depth in range(len(path)):
            model.get_submodule(".".join(path[:depth]))._is_hf_initialized = False
    model.initialize_weights()
