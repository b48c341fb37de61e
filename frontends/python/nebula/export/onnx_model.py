"""Writes an ONNX model: the graph that the run began with, and the trained weights."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper
from onnx.external_data_helper import uses_external_data

from nebula.export import low_rank_split, widening
from nebula.export.trained_weights import Array, TrainedWeights
from nebula.export.verification import TrainedModel
from nebula.models import hub, onnx_file
from nebula.models.source import GRAPH_FILE

_DATA_FILE = f"{GRAPH_FILE}.data"
# Protocol Buffers end at 2 GiB, which a model in half precision may pass once it is widened.
_MOST_INLINE_BYTES = 1_900_000_000
_LEAST_EXTERNAL_BYTES = 1024


def write(trained: TrainedModel, out: Path) -> None:
    model, weights = onnx.load(trained.graph, load_external_data=False), trained.weights
    _separate_aliases(model.graph, weights)
    weights.check_names(tensor.name for tensor in model.graph.initializer)
    if weights.split:
        low_rank_split.apply(model, weights.split, weights.split_factors())
    if hub.is_huggingface(trained.job):
        onnx_file.turn_off_dropout(model.graph)
        kept = {it.key: it.value for it in model.metadata_props if it.key != "nebula.sources"}
        onnx.helper.set_model_props(model, kept)
    widening.widen_types(model)

    protos = list(onnx_file.tensors(model))
    own = {id(proto) for proto in protos[: len(model.graph.initializer)] if proto.name in weights}
    values = [_value(p, trained, weights if id(p) in own else None) for p in protos]
    is_large = sum(value.nbytes for value in values) > _MOST_INLINE_BYTES
    outside = [
        index
        for index, (proto, value) in enumerate(zip(protos, values, strict=True))
        if uses_external_data(proto) or (is_large and value.nbytes >= _LEAST_EXTERNAL_BYTES)
    ]
    if outside:
        # Data that starts on a page can be mapped rather than read.
        moved = ir.external_data.convert_tensors_to_external(
            [values[index] for index in outside], out, _DATA_FILE, alignment=4096
        )
        for index, value in zip(outside, moved, strict=True):
            values[index] = value
    for proto, value in zip(protos, values, strict=True):
        if isinstance(value, ir.LazyTensor):
            proto.CopyFrom(numpy_helper.from_array(value.numpy(), proto.name))
        elif isinstance(value, ir.ExternalTensor):
            proto.CopyFrom(ir.serde.serialize_tensor(value))
    onnx.save(model, out / GRAPH_FILE)


def _value(
    proto: TensorProto, model: TrainedModel, weights: TrainedWeights | None
) -> ir.TensorProtocol:
    """What the tensor is to hold. It is computed only as it is written."""
    source = partial(_open, proto, model)
    dtype = ir.DataType(widening.widened(proto.data_type))
    if weights is None and dtype == proto.data_type:
        return source()

    def compute() -> ir.Tensor:
        def original() -> Array:
            return source().numpy().astype(dtype.numpy())

        values = original() if weights is None else weights.value(proto.name, proto.dims, original)
        return ir.Tensor(np.asarray(values, dtype.numpy()))

    return ir.LazyTensor(compute, dtype, ir.Shape(proto.dims), name=proto.name)


def _open(proto: TensorProto, model: TrainedModel) -> ir.TensorProtocol:
    if hub.is_huggingface(model.job) and proto.name in model.start.sources:
        read = partial(model.start.read, proto.name)
        shape = ir.Shape(proto.dims)
        return ir.LazyTensor(lambda: ir.Tensor(read()), ir.DataType.FLOAT, shape, name=proto.name)
    tensor = ir.serde.deserialize_tensor(proto)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    # onnx_ir would follow no link out of a model's folder, and in the hub's cache all files are so.
    if not (file := onnx_file.external_file(model.graph, str(tensor.location))):
        raise model.job.error(
            "model.source", f'{proto.name} lies in "{tensor.location}", not beside the model'
        )
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=proto.name
    )


def _separate_aliases(graph: onnx.GraphProto, trained: TrainedWeights) -> None:
    """Gives an initializer of its own to each `Identity` alias that trained apart."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type == "Identity" and node.input[0] in initializers:
            alias, original = node.output[0], initializers[node.input[0]]
            initializers[alias] = original
            if alias in trained:
                graph.node.remove(node)
                graph.initializer.append(original)
                graph.initializer[-1].name = alias
