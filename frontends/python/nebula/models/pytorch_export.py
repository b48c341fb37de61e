"""Exports a PyTorch model's training graph to ONNX.

The graph holds no weights. Its initializers carry the model's own names and point into the
safetensors file beside it, so one folder serves both transformers and the compiler.
"""

import json
import logging
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Signature:
    """The graph's integer inputs with their axes, and how its one output follows from them."""

    inputs: Mapping[str, Sequence[str]]
    logits: Callable[[Any, dict[str, Any]], Any]


class _Graph(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, signature: Signature) -> None:
        super().__init__()
        self.add_module(_WRAPPED, model)
        self.signature = signature

    def forward(self, *tensors: Any) -> Any:
        inputs = dict(zip(self.signature.inputs, tensors, strict=True))
        return self.signature.logits(self.get_submodule(_WRAPPED), inputs)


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


def export(model: Any, signature: Signature, folder: Path, metadata: Mapping[str, Any]) -> None:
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
            graph = exporter(module.train(), signature.inputs)
            _attach_weights(graph.graph, names, folder / WEIGHTS_FILE)
            _compare(graph, module.eval(), signature.inputs, folder)
        except Exception as failure:  # The exporters run model code, which may raise anything.
            failures.append(f"\n  by {label}: {_first_cause(failure)}")
            continue
        _save(graph, {**_describe(model, names, graph.graph), **metadata}, folder)
        return
    raise InputError(f"PyTorch cannot export {type(model).__name__} to ONNX" + "".join(failures))


def export_shapes(
    model: Any, signature: Signature, weights: Mapping[str, Any], folder: Path, fresh: Sequence[str]
) -> None:
    """Writes GRAPH_FILE for the WEIGHTS_FILE that is there. It takes `model` apart, and cannot
    check the graph against it."""
    names = stored_names(model)
    trained = {names[name] for name, value in model.named_parameters() if value.requires_grad}
    further = {f"{_WRAPPED}.{name}": weight for name, weight in weights.items()}
    graph = trace(
        _GraphOfInputs(model, signature, list(weights)).train(), signature.inputs, further
    )
    _attach_weights(graph.graph, names, folder / WEIGHTS_FILE)
    used = sorted(trained & {tensor.name for tensor in graph.graph.initializer})
    _save(graph, {"nebula.weights": used, "nebula.fresh_weights": fresh}, folder)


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
    module: Any, inputs: Mapping[str, Sequence[str]], further: Mapping[str, Any] | None = None
) -> onnx.ModelProto:
    """Exports through TorchScript. The module's state comes out as further inputs."""
    further = further or {}
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        file = Path(scratch, GRAPH_FILE)
        torch.onnx.export(
            module,
            (*_example(inputs, smallest_size=3), *further.values()),
            file,
            dynamo=False,
            input_names=[*inputs, *further],
            output_names=["logits"],
            dynamic_axes={name: dict(enumerate(axes)) for name, axes in inputs.items()},
            opset_version=_OPSET,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            export_params=False,
        )
        graph = onnx.load(file)
    graph.graph.output[0].type.tensor_type.ClearField("shape")
    return graph


def capture(module: Any, inputs: Mapping[str, Sequence[str]]) -> onnx.ModelProto:
    """Exports through torch.export. The module's state comes out as further inputs."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            _example(inputs, smallest_size=3),
            dynamo=True,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_shapes=(tuple(dict(enumerate(axes)) for axes in inputs.values()),),
            opset_version=_OPSET,
            optimize=False,  # It would fold and merge weights.
            verbose=False,
        )
    graph = program.model.graph
    for name in module.state_dict().keys() & graph.initializers.keys():
        graph.inputs.append(graph.initializers.pop(name))
    return program.model_proto


def _example(inputs: Mapping[str, Sequence[str]], smallest_size: int) -> tuple[Any, ...]:
    """Inputs in which no two axes are equally long and the first row is padded."""
    axes = dict.fromkeys(axis for shape in inputs.values() for axis in shape)
    sizes = {axis: smallest_size + 4 * index for index, axis in enumerate(axes)}
    random = torch.Generator().manual_seed(0)
    tensors = []
    for name, shape in inputs.items():
        # Every vocabulary has the ids below 8, but most have only two token types.
        limit = 8 if name.endswith("input_ids") else 1
        tensor = torch.randint(limit, [sizes[axis] for axis in shape], generator=random)
        if name.endswith("attention_mask"):
            tensor.fill_(1)[0, -2:] = 0
        tensors.append(tensor)
    return tuple(tensors)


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
    for node in graph.node:
        node.name = node.name.removeprefix(f"/{_WRAPPED}")
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renamed)


def _compare(
    graph: onnx.ModelProto, module: Any, inputs: Mapping[str, Sequence[str]], folder: Path
) -> None:
    without_dropout = onnx.ModelProto()
    without_dropout.CopyFrom(graph)
    turn_off_dropout(without_dropout.graph)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(folder)
    )
    session = onnxruntime.InferenceSession(without_dropout.SerializeToString(), options)

    example = dict(zip(inputs, _example(inputs, smallest_size=2), strict=True))
    feed = {value.name: example[value.name].numpy() for value in session.get_inputs()}
    (actual,) = session.run(None, feed)
    with torch.no_grad():
        expected = module(*example.values()).numpy()
    # Masked positions may hold huge values, which must not widen the tolerance.
    tolerance = 1e-2 * float(np.median(np.abs(expected))) + 1e-6
    if actual.shape != expected.shape or not np.allclose(actual, expected, 1e-3, tolerance):
        raise ValueError("the graph's output differs from the model's on inputs of another shape")


def _describe(model: Any, names: Mapping[str, str], graph: onnx.GraphProto) -> dict[str, Any]:
    """What ONNX itself cannot say: which initializers train, and which rows of them do not."""
    used = {tensor.name for tensor in graph.initializer}
    trained = {names[name] for name, value in model.named_parameters() if value.requires_grad}
    padding_rows = {
        names[f"{name}.weight"]: module.padding_idx
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None
    }
    return {
        "nebula.weights": sorted(trained & used),
        "nebula.padding_rows": {name: row for name, row in padding_rows.items() if name in used},
    }


def _first_cause(failure: BaseException) -> str:
    while failure.__cause__:
        failure = failure.__cause__
    return str(failure).strip().partition("\n")[0] or type(failure).__name__
