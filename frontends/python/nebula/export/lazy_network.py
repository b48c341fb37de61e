"""Runs a model in PyTorch before it is written, holding one of its weights at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from safetensors.numpy import load_file

from nebula.export import descriptions, huggingface
from nebula.export.safetensors_writer import LazyTensor
from nebula.export.trained_weights import TrainedWeights
from nebula.export.verification import TrainedModel
from nebula.models.source import FACTORS_FILE
from nebula.tasks import task_of

Runner = Callable[[Callable[[Any], Any]], Any]


def runner(model: TrainedModel, dtype: str = "F32") -> Runner:
    """Calls a function with the model, which is built when that first happens."""
    import torch

    from nebula.models import pytorch_hollow, pytorch_loading

    @cache
    def build() -> tuple[Any, dict[int, Any]]:
        config = pytorch_loading.read_config(model.graph.parent, {})
        make = partial(pytorch_loading.from_config, task_of(model.job).auto_class, config)
        network = pytorch_hollow.replace_meta(pytorch_hollow.build(make)).eval()
        return network, _attach(network, huggingface.tensors(model, dtype))

    def run(function: Callable[[Any], Any]) -> Any:
        network, readers = build()
        with torch.no_grad(), pytorch_hollow.ReadOnUse(readers):
            return function(network)

    return run


def untrained(model: TrainedModel) -> TrainedModel:
    """As it was before the first step."""
    file = model.graph.with_name(FACTORS_FILE)
    factors = load_file(file) if file.is_file() else {}
    job = replace(model.job, settings={})
    return replace(
        model, weights=TrainedWeights(job, factors, map(descriptions.from_name, factors))
    )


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
