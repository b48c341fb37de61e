"""Makes in an ONNX graph the change that the compiler's low-rank split made in its own."""

import json
from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from nebula.errors import NebulaError
from nebula.export.trained_weights import Array
from nebula.export.widening import widened

# Their result holds their first input's values.
_VIEWS = ("Reshape", "Flatten", "Identity", "Cast", "Dropout")


def apply(model: onnx.ModelProto, weight: str, factors: Mapping[str, Array]) -> None:
    """`factors`, in order, multiply to what takes the place of the initializer `weight`."""
    graph = model.graph
    _remove_residual(graph, weight)

    (old,) = (tensor for tensor in graph.initializer if tensor.name == weight)
    dtype = helper.tensor_dtype_to_np_dtype(widened(old.data_type))
    graph.initializer.remove(old)
    for listed in [value for value in graph.input if value.name == weight]:
        graph.input.remove(listed)
    graph.initializer.extend(
        numpy_helper.from_array(values.astype(dtype), name) for name, values in factors.items()
    )
    left, middle, right = factors
    partial = f"{weight}.svd_scaled"
    graph.node.insert(0, helper.make_node("MatMul", [left, middle], [partial]))
    graph.node.insert(1, helper.make_node("MatMul", [partial, right], [weight]))

    for entry in model.metadata_props:
        if entry.key in ("nebula.weights", "nebula.fresh_weights"):
            names = json.loads(entry.value)
            if weight in names:
                entry.value = json.dumps([*(name for name in names if name != weight), *factors])


def _remove_residual(graph: onnx.GraphProto, weight: str) -> None:
    """It is the first sum of the layer's input and something that follows from its weight."""
    origins: dict[str, str] = {}
    later = {weight}
    layer_input = None
    for node in graph.node:
        sources = [origins.get(name, name) for name in node.input]
        if node.op_type in _VIEWS:
            origins[node.output[0]] = sources[0]
        if later.isdisjoint(node.input):
            continue
        later.update(node.output)
        if layer_input is None and node.op_type in ("MatMul", "Gemm"):
            layer_input = sources[0]
        elif node.op_type in ("Add", "Sum") and len(sources) == 2 and layer_input in sources:
            del node.input[sources.index(layer_input)]
            node.op_type = "Identity"
            return
    raise NebulaError(f"cannot find the residual round {weight} in the model's graph")
