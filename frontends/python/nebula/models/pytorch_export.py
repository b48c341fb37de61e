"""Exports a PyTorch model's training graph to ONNX.

The graph holds no weights. Its initializers carry the model's own names and point into the
safetensors file beside it, so one folder serves both transformers and the compiler.
"""

import io
import json
import os
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.torch import save_file

from nebula.errors import InputError
from nebula.models import tensor_layout
from nebula.models.onnx_file import turn_off_dropout
from nebula.models.source import GRAPH_FILE, WEIGHTS_FILE

_OPSET = 18
_WRAPPED = "wrapped"
_FIXED_DRAW = 0.5
_LONGEST_CAUSE = 240

Axes = Sequence[str | int]  # a symbol or a size for each


@dataclass(frozen=True)
class Signature:
    """The graph's inputs and outputs with their axes, and how the model computes these."""

    inputs: Mapping[str, Axes]
    compute: Callable[[Any, dict[str, Any]], Any]  # gives a tuple if there are several outputs
    outputs: Mapping[str, Axes | None] = field(default_factory=lambda: {"logits": None})
    input_types: Mapping[str, Any] = field(default_factory=dict)  # of those that are not int64
    denotations: Mapping[str, str] = field(default_factory=dict)  # what some of either mean


class _Graph(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, signature: Signature) -> None:
        super().__init__()
        self.add_module(_WRAPPED, model)
        self.signature = signature

    def forward(self, *tensors: Any) -> Any:
        inputs = dict(zip(self.signature.inputs, tensors, strict=True))
        return self.signature.compute(self.get_submodule(_WRAPPED), inputs)


class _GraphOfInputs(torch.nn.Module):  # type: ignore[misc]
    """Takes the weights as further inputs, because the exporter would copy those of a module."""

    def __init__(self, model: Any, signature: Signature, order: Sequence[str]) -> None:
        super().__init__()
        self.graph = _Graph(model, signature)
        names = stored_names(model)
        self.places = []
        for path, module in model.named_modules(remove_duplicate=False):
            module._non_persistent_buffers_set.update(module._buffers)
            for name, _ in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                self.places.append((module, name, order.index(names[f"{path}.{name}".lstrip(".")])))

    def forward(self, *tensors: Any) -> Any:
        count = len(self.graph.signature.inputs)
        for module, name, index in self.places:
            setattr(module, name, tensors[count + index])
        return self.graph(*tensors[:count])


class _FixedDraws(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.fill_(_FIXED_DRAW) if op is torch.rand_like else result


def export(
    model: Any,
    signature: Signature,
    folder: Path,
    metadata: Mapping[str, Any],
    frozen: Collection[str] = (),
) -> None:
    """Writes GRAPH_FILE and WEIGHTS_FILE with the first exporter whose graph proves right.

    Tracing is some twenty times faster than torch.export, but silently fixes whatever the model
    decides in Python. So each graph is compared with the model on inputs of another shape.
    """
    names = stored_names(model)
    state = model.state_dict()
    tensors = {name: state[name].contiguous() for name in dict.fromkeys(names.values())}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})

    module = _Graph(model, signature)
    failures = []
    for label, exporter in (("tracing", trace), ("torch.export", capture)):
        try:
            graph = exporter(module.train(), signature)
            _attach_weights(graph.graph, names, folder / WEIGHTS_FILE)
            _declare_ports(graph.graph, signature)
            _compare(graph, module.eval(), signature, folder)
        except Exception as failure:  # The exporters run model code, which may raise anything.
            failures.append(f"\n  by {label}: {_first_cause(failure)}")
            continue
        _seed_draws(graph.graph)
        _save(graph, {**_describe(model, names, graph.graph, frozen), **metadata}, folder)
        return
    raise InputError(f"PyTorch cannot export {type(model).__name__} to ONNX" + "".join(failures))


def export_shapes(
    model: Any, signature: Signature, weights: Mapping[str, Any], folder: Path, head: Sequence[str]
) -> None:
    """Writes GRAPH_FILE for the WEIGHTS_FILE that is there. It takes `model` apart, and cannot
    check the graph against it."""
    names = stored_names(model)
    trained = {names[name] for name, value in model.named_parameters() if value.requires_grad}
    further = {f"{_WRAPPED}.{name}": weight for name, weight in weights.items()}
    graph = trace(_GraphOfInputs(model, signature, list(weights)).train(), signature, further)
    _attach_weights(graph.graph, names, folder / WEIGHTS_FILE)
    _declare_ports(graph.graph, signature)
    used = sorted(trained & {tensor.name for tensor in graph.graph.initializer})
    _save(graph, {"nebula.weights": used, "nebula.head_weights": head}, folder)


def _save(graph: onnx.ModelProto, metadata: Mapping[str, Any], folder: Path) -> None:
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(graph, folder / GRAPH_FILE)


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


def trace(
    module: Any, signature: Signature, further: Mapping[str, Any] | None = None
) -> onnx.ModelProto:
    """Exports through TorchScript. The module's state comes out as further inputs."""
    inputs, further = signature.inputs, further or {}
    with tempfile.TemporaryDirectory() as scratch, _silence():
        file = Path(scratch, GRAPH_FILE)
        torch.onnx.export(
            module,
            (*_example(signature, smallest_size=3), *further.values()),
            file,
            dynamo=False,
            input_names=[*inputs, *further],
            output_names=list(signature.outputs),
            dynamic_axes={name: _symbols(axes) for name, axes in inputs.items()},
            opset_version=_OPSET,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            export_params=False,
        )
        return onnx.load(file)


def capture(module: Any, signature: Signature) -> onnx.ModelProto:
    """Exports through torch.export. The module's state comes out as further inputs."""
    with _silence():
        program = torch.onnx.export(
            module,
            _example(signature, smallest_size=3),
            dynamo=True,
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            dynamic_shapes=(tuple(map(_symbols, signature.inputs.values())),),
            opset_version=_OPSET,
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


def _example(signature: Signature, smallest_size: int) -> tuple[Any, ...]:
    """Inputs in which no two axes are equally long and the first row is padded."""
    axes = dict.fromkeys(a for shape in signature.inputs.values() for a in _symbols(shape).values())
    sizes: dict[Any, int] = {axis: smallest_size + 4 * index for index, axis in enumerate(axes)}
    random = torch.Generator().manual_seed(0)
    tensors = []
    for name, shape in signature.inputs.items():
        size = [sizes.get(axis, axis) for axis in shape]
        if dtype := signature.input_types.get(name):
            tensors.append(torch.randn(size, generator=random).relu().to(dtype))
            continue
        # Every vocabulary has the ids below 8, but most have only two token types.
        tensor = torch.randint(8 if name.endswith("input_ids") else 1, size, generator=random)
        if name.endswith("attention_mask"):
            tensor.fill_(1)[0, -2:] = 0
        tensors.append(tensor)
    return tuple(tensors)


def _declare_ports(graph: onnx.GraphProto, signature: Signature) -> None:
    """An exporter's own idea of an output's shape may hold the example's sizes."""
    for port, axes in zip(graph.output, signature.outputs.values(), strict=True):
        element = port.type.tensor_type.elem_type
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, axes))
    for port in (*graph.input, *graph.output):
        if denotation := signature.denotations.get(port.name):
            port.type.denotation = denotation


def _draws(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == "RandomUniformLike"]


def _set_attributes(node: onnx.NodeProto, **values: float) -> None:
    kept = [attribute for attribute in node.attribute if attribute.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *(onnx.helper.make_attribute(*item) for item in values.items())])


def _seed_draws(graph: onnx.GraphProto) -> None:
    """Numbers them from 1, so that what a run draws does not depend on the exporter's release."""
    for number, node in enumerate(_draws(graph), 1):
        _set_attributes(node, seed=float(number))


def _attach_weights(graph: onnx.GraphProto, names: Mapping[str, str], file: Path) -> None:
    """Turns the inputs that stand for the model's state into initializers that lie in `file`."""
    renamed = {f"{_WRAPPED}.{name}": stored for name, stored in names.items()}
    _rename(graph, renamed)
    extents = tensor_layout.extents(file)
    state = {renamed[value.name]: value for value in graph.input if value.name in renamed}
    for name, value in sorted(state.items()):
        extent = extents[name]
        tensor = graph.initializer.add(
            name=name,
            dims=extent.shape,
            data_type=value.type.tensor_type.elem_type,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": file.name, "offset": extent.offset, "length": extent.length}
        for key, text in place.items():
            tensor.external_data.add(key=key, value=str(text))
    data_inputs = [value for value in graph.input if value.name not in renamed]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(data_inputs)


def _rename(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    taken = {node.name for node in graph.node}
    for node in graph.node:
        if (shorter := node.name.removeprefix(f"/{_WRAPPED}")) not in taken:
            node.name = shorter
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renamed)


def _compare(graph: onnx.ModelProto, module: Any, signature: Signature, folder: Path) -> None:
    certain = onnx.ModelProto()
    certain.CopyFrom(graph)
    turn_off_dropout(certain.graph)
    for node in _draws(certain.graph):
        _set_attributes(node, low=_FIXED_DRAW, high=_FIXED_DRAW)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    session = onnxruntime.InferenceSession(certain.SerializeToString(), options)

    example = dict(zip(signature.inputs, _example(signature, smallest_size=2), strict=True))
    feed = {value.name: example[value.name].numpy() for value in session.get_inputs()}
    with torch.no_grad(), _FixedDraws():
        outputs = module(*example.values())
    expected = outputs if isinstance(outputs, tuple) else (outputs,)
    if not all(map(_is_close, session.run(None, feed), (tensor.numpy() for tensor in expected))):
        raise ValueError("the graph's output differs from the model's on inputs of another shape")


def _is_close(actual: Any, expected: Any) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return bool(np.array_equal(actual, expected))
    # Masked positions may hold huge values, which must not widen the tolerance.
    tolerance = 1e-2 * float(np.median(np.abs(expected))) + 1e-6
    return bool(np.allclose(actual, expected, 1e-3, tolerance))


def _describe(
    model: Any, names: Mapping[str, str], graph: onnx.GraphProto, frozen: Collection[str]
) -> dict[str, Any]:
    """What ONNX itself cannot say: which initializers train, and which rows of them do not."""
    used = {tensor.name for tensor in graph.initializer}
    trained = {names[name] for name, value in model.named_parameters() if value.requires_grad}
    padding_rows = {
        names[f"{name}.weight"]: module.padding_idx
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None
    }
    held = {names[name] for name in frozen}
    return {
        "nebula.weights": sorted(trained & used - held),
        "nebula.frozen_weights": sorted(held & used),
        "nebula.padding_rows": {name: row for name, row in padding_rows.items() if name in used},
    }


def _first_cause(failure: BaseException) -> str:
    while failure.__cause__:
        failure = failure.__cause__
    line = str(failure).strip().partition("\n")[0] or type(failure).__name__
    return textwrap.shorten(line, _LONGEST_CAUSE, placeholder=" ...")
