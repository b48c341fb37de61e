"""Makes a half-precision ONNX graph compute in float32, as it did in training.

Most updates of a fine-tune are smaller than half precision's steps, so rounding the trained weights
would give another model than the one that was scored. Inputs and outputs keep their types.
"""

import onnx
from onnx import TensorProto, helper

from nebula.models import onnx_file

_HALF = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# The attributes of the standard operators that name an element type.
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision")


def widened(element: int) -> int:
    return TensorProto.FLOAT if element in _HALF else element


def widen_types(model: onnx.ModelProto) -> None:
    """Changes all but the tensors, which the caller must write with `widened` types."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    declared = [*graph.value_info, *(port for port in graph.input if port.name in weights)]
    declared += [value for function in model.functions for value in function.value_info]
    for node in onnx_file.nodes(model):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _HALF:
                attribute.i = TensorProto.FLOAT
            declared += [*attribute.g.input, *attribute.g.output, *attribute.g.value_info]

    ports = [port for port in (*graph.input, *graph.output) if port.name not in weights]
    inner = {port.name: f"{port.name}.float32" for port in ports if _element(port) in _HALF}
    for value in declared:
        if _element(value) in _HALF and value.name not in inner:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    _rename(graph, inner)
    inputs = {port.name for port in graph.input}
    for port in {port.name: port for port in ports if port.name in inner}.values():
        name = port.name
        if name in inputs:
            graph.node.insert(
                0, helper.make_node("Cast", [name], [inner[name]], to=TensorProto.FLOAT)
            )
        else:
            graph.node.append(helper.make_node("Cast", [inner[name]], [name], to=_element(port)))


def _element(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _rename(graph: onnx.GraphProto, renamed: dict[str, str]) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, renamed)
