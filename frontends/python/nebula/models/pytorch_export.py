"""Exports a PyTorch model's training graph to ONNX.

The graph holds no weights. Its initializers carry the model's own names, and either lie in the
safetensors file beside it or name their source; see `starting_weights`.
"""

import json
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from safetensors.torch import save_file

from nebula.errors import InputError
from nebula.models import (
    pytorch_experts,
    pytorch_marks,
    pytorch_tracing,
    starting_weights,
    tensor_layout,
)
from nebula.models.onnx_file import turn_off_dropout
from nebula.models.pytorch_tracing import WRAPPED, Graph, Signature, example, stored_names
from nebula.models.source import GRAPH_FILE, WEIGHTS_FILE
from nebula.models.starting_weights import Source

_FIXED_DRAW = 0.5
_LONGEST_CAUSE = 240

Exporter = Callable[[Graph, Signature], onnx.ModelProto]


@dataclass(frozen=True)
class Weights:
    """What an export must know of a model's weights, beyond what the model says."""

    sources: Mapping[str, Source] = field(default_factory=dict)  # of those that it need not hold
    frozen: Collection[str] = ()
    are_hollow: bool = False  # whether those with a source lack their values
    # If so, a small model of the same kind to check the exporter on, or None to trust it.
    cut_down: Any = None
    narrow_type: Any = None  # the others are stored in this wherever that loses nothing


class _FixedDraws(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        return result.fill_(_FIXED_DRAW) if op is torch.rand_like else result


def export(
    model: Any,
    signature: Signature,
    folder: Path,
    metadata: Mapping[str, Any],
    weights: Weights | None = None,
) -> None:
    """Writes the graph and its weights, with the first exporter whose graph proves right.

    Tracing is some twenty times faster than torch.export, but silently fixes whatever the model
    decides in Python. So each graph is compared with the model on inputs of another shape.
    """
    weights = weights or Weights()
    trace = pytorch_tracing.trace_hollow if weights.are_hollow else pytorch_tracing.trace
    failures = []
    for label, exporter in (("tracing", trace), ("torch.export", pytorch_tracing.capture)):
        try:
            if weights.cut_down:
                _compare(
                    _export(exporter, weights.cut_down, signature), weights.cut_down, signature
                )
            graph = _export(exporter, model, signature)
            if not weights.are_hollow:
                _compare(graph, model, signature)
        except Exception as failure:  # The exporters run model code, which may raise anything.
            failures.append(f"\n  by {label}: {_first_cause(failure)}")
            continue
        _seed_draws(graph.graph)
        named = _store_weights(graph.graph, model, weights, folder)
        described = _describe(model, stored_names(model), graph.graph, weights.frozen)
        properties = {**described, "nebula.sources": named, **metadata}
        onnx.helper.set_model_props(graph, {k: json.dumps(v) for k, v in properties.items()})
        onnx.save(graph, folder / GRAPH_FILE)
        return
    raise InputError(f"PyTorch cannot export {type(model).__name__} to ONNX" + "".join(failures))


def _export(exporter: Exporter, model: Any, signature: Signature) -> onnx.ModelProto:
    with pytorch_experts.looked_up(model), pytorch_marks.naming_delta_rule(model):
        graph = exporter(Graph(model, signature).train(), signature)
    pytorch_marks.define_functions(graph, pytorch_tracing.OPSET)
    _declare_weights(graph.graph, model)
    _declare_ports(graph.graph, signature)
    return graph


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


def _declare_weights(graph: onnx.GraphProto, model: Any) -> None:
    """Turns the inputs that stand for the model's state into initializers, as yet without data."""
    renamed = {f"{WRAPPED}.{name}": stored for name, stored in stored_names(model).items()}
    _rename(graph, renamed)
    tensors = model.state_dict()
    state = {renamed[value.name]: value for value in graph.input if value.name in renamed}
    for name, value in sorted(state.items()):
        tensor = graph.initializer.add(
            name=name,
            dims=tensors[name].shape,
            data_type=value.type.tensor_type.elem_type,
            data_location=onnx.TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value=WEIGHTS_FILE)
    data_inputs = [value for value in graph.input if value.name not in renamed]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(data_inputs)


def _store_weights(
    graph: onnx.GraphProto, model: Any, weights: Weights, folder: Path
) -> dict[str, Any]:
    """Writes those without a source. Returns what the compiler is to know of the others."""

    def stored(tensor: Any) -> Any:
        may_narrow = weights.narrow_type and tensor.is_floating_point() and tensor.dim() > 1
        narrow = tensor.to(weights.narrow_type) if may_narrow else tensor
        return (
            narrow if may_narrow and torch.equal(narrow.float(), tensor) else tensor
        ).contiguous()

    state, sources = model.state_dict(), weights.sources
    own = [name for name in dict.fromkeys(stored_names(model).values()) if name not in sources]
    save_file({n: stored(state[n]) for n in own}, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    starting_weights.save(sources, folder)
    extents, named = tensor_layout.extents(folder / WEIGHTS_FILE), {}
    for tensor in graph.initializer:
        if not tensor.external_data:
            continue
        if source := sources.get(tensor.name):
            extent, named[tensor.name] = source.extent, starting_weights.for_compiler(source)
            del tensor.external_data[:]
        else:
            extent = extents[tensor.name]
            for key, number in (("offset", extent.offset), ("length", extent.length)):
                tensor.external_data.add(key=key, value=str(number))
        element = np.dtype(tensor_layout.numpy_type(extent.dtype))
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(element)
    return named


def _rename(graph: onnx.GraphProto, renamed: Mapping[str, str]) -> None:
    taken = {node.name for node in graph.node}
    for node in graph.node:
        if (shorter := node.name.removeprefix(f"/{WRAPPED}")) not in taken:
            node.name = shorter
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renamed)


def _compare(graph: onnx.ModelProto, model: Any, signature: Signature) -> None:
    certain = onnx.ModelProto()
    certain.CopyFrom(graph)
    turn_off_dropout(certain.graph)
    for node in _draws(certain.graph):
        _set_attributes(node, low=_FIXED_DRAW, high=_FIXED_DRAW)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    state = model.state_dict()
    names = [it.name for it in graph.graph.initializer if it.external_data]
    arrays = [state[name].contiguous().numpy() for name in names]
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays]
    options.add_external_initializers(names, values)
    session = onnxruntime.InferenceSession(certain.SerializeToString(), options)

    inputs = dict(zip(signature.inputs, example(signature, smallest_size=2), strict=True))
    feed = {value.name: inputs[value.name].numpy() for value in session.get_inputs()}
    with torch.no_grad(), _FixedDraws():
        outputs = Graph(model, signature).eval()(*inputs.values())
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
