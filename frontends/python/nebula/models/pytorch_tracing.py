"""PyTorch's two ways to ONNX. Both leave the model's state as further inputs of the graph."""

import io
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import torch

from nebula.models import pytorch_hollow
from nebula.models.source import GRAPH_FILE

OPSET = 18
WRAPPED = "wrapped"  # what the names of the state start with

Axes = Sequence[str | int]  # a symbol or a size for each


@dataclass(frozen=True)
class Signature:
    """The graph's inputs and outputs with their axes, and how the model computes these."""

    inputs: Mapping[str, Axes]
    compute: Callable[[Any, dict[str, Any]], Any]  # gives a tuple if there are several outputs
    outputs: Mapping[str, Axes | None] = field(default_factory=lambda: {"logits": None})
    input_types: Mapping[str, Any] = field(default_factory=dict)  # of those that are not int64
    denotations: Mapping[str, str] = field(default_factory=dict)  # what some of either mean


class Graph(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, signature: Signature) -> None:
        super().__init__()
        self.add_module(WRAPPED, model)
        self.signature = signature

    def forward(self, *tensors: Any) -> Any:
        inputs = dict(zip(self.signature.inputs, tensors, strict=True))
        return self.signature.compute(self.get_submodule(WRAPPED), inputs)


class _GraphOfInputs(torch.nn.Module):  # type: ignore[misc]
    """Takes the weights as further inputs. `places` has each one's module, name and position."""

    def __init__(self, graph: Graph, places: Sequence[tuple[Any, str, int]]) -> None:
        super().__init__()
        self.graph, self.places = graph, places

    def forward(self, *tensors: Any) -> Any:
        count = len(self.graph.signature.inputs)
        for module, name, index in self.places:
            vars(module)[name] = tensors[count + index]
        with pytorch_hollow.SkipProducts():
            return self.graph(*tensors[:count])


def stored_names(model: Any) -> dict[str, str]:
    """Maps each name of the model's state to the one under which its tensor is stored.

    Tied weights are stored once, under the name that transformers ties the others to.
    """
    followers = getattr(model, "all_tied_weights_keys", {})
    state = model.state_dict(keep_vars=True)
    leaders: dict[int, str] = {}
    for name in sorted(state, key=lambda name: name in followers):
        leaders.setdefault(id(state[name]), name)
    return {name: leaders[id(tensor)] for name, tensor in state.items()}


def trace_hollow(module: Graph, signature: Signature) -> onnx.ModelProto:
    """As `trace`, and it neither copies nor reads a weight. Buffers become constants."""
    model = module.get_submodule(WRAPPED)
    names = stored_names(model)
    weights = {names[name]: weight.detach() for name, weight in model.named_parameters()}
    positions = {name: position for position, name in enumerate(weights)}
    with pytorch_hollow.taken_apart(model) as stood:
        places = [(owner, name, positions[names[whole]]) for owner, name, whole in stood]
        further = {f"{WRAPPED}.{name}": weight for name, weight in weights.items()}
        return trace(_GraphOfInputs(module, places).train(), signature, further)


def trace(
    module: Any, signature: Signature, further: Mapping[str, Any] | None = None
) -> onnx.ModelProto:
    """Exports through TorchScript."""
    inputs, further = signature.inputs, further or {}
    splitting = mock.patch.object(torch, "tensor_split", partial(_split, torch.tensor_split))
    with tempfile.TemporaryDirectory() as scratch, _silence(), splitting:
        file = Path(scratch, GRAPH_FILE)
        torch.onnx.export(
            module,
            (*example(signature, smallest_size=3), *further.values()),
            file,
            dynamo=False,
            input_names=[*inputs, *further],
            output_names=list(signature.outputs),
            dynamic_axes={name: _symbols(axes) for name, axes in inputs.items()},
            opset_version=OPSET,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            export_params=False,
        )
        return onnx.load(file)


def _split(usual: Callable[..., Any], tensor: Any, places: Any, dim: int = 0) -> Any:
    """The tracer takes a list of places that depend on a shape for a number of parts."""
    if not isinstance(places, list | tuple):
        return usual(tensor, places, dim)
    before = [slice(None)] * (dim % tensor.dim())
    return tuple(tensor[*before, start:end] for start, end in pairwise([None, *places, None]))


def capture(module: Any, signature: Signature) -> onnx.ModelProto:
    """Exports through torch.export."""
    with _silence():
        program = torch.onnx.export(
            module,
            example(signature, smallest_size=3),
            dynamo=True,
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            dynamic_shapes=(tuple(map(_symbols, signature.inputs.values())),),
            opset_version=OPSET,
            optimize=False,  # It would fold and merge weights.
            verbose=False,
        )
    graph = program.model.graph
    for name in module.state_dict().keys() & graph.initializers.keys():
        graph.inputs.append(graph.initializers.pop(name))
    return program.model_proto


@contextmanager
def _silence() -> Iterator[None]:
    """An exporter that fails prints its whole graph, from Python and from C++."""
    streams = (sys.stdout, sys.stderr)
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}

    def point_at(targets: Mapping[int, int]) -> None:
        for stream in streams:
            stream.flush()
        for descriptor, target in targets.items():
            os.dup2(target, descriptor)

    with Path(os.devnull).open("w") as nowhere, warnings.catch_warnings(action="ignore"):
        try:
            point_at(dict.fromkeys(originals, nowhere.fileno()))
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                yield
        finally:
            point_at(originals)
            for original in originals.values():
                os.close(original)


def _symbols(axes: Axes) -> dict[int, str]:
    return {index: axis for index, axis in enumerate(axes) if isinstance(axis, str)}


def example(signature: Signature, smallest_size: int) -> tuple[Any, ...]:
    """Inputs in which no two axes are equally long and the first row is padded."""
    axes = dict.fromkeys(a for shape in signature.inputs.values() for a in _symbols(shape).values())
    sizes: dict[Any, int] = {axis: smallest_size + 4 * index for index, axis in enumerate(axes)}
    random = torch.Generator().manual_seed(0)
    tensors = []
    for name, shape in signature.inputs.items():
        size = [sizes.get(axis, axis) for axis in shape]
        if dtype := signature.input_types.get(name):
            values = torch.ones(size) if name == "labels" else torch.randn(size, generator=random)
            tensors.append(values.relu().to(dtype))
            continue
        # Every vocabulary has the ids below 8, but most have only two token types.
        tensor = torch.randint(8 if name.endswith("input_ids") else 1, size, generator=random)
        if name.endswith(("attention_mask", "in_reply")):
            tensor.fill_(1)[0, -2:] = 0
        tensors.append(tensor)
    return tuple(tensors)
