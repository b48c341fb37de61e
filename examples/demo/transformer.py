"""A small causal transformer, written directly as an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTEXT = 64
WIDTH = 64
HEADS = 4
BLOCKS = 3


class _Builder:
    """Each method adds nodes and returns the name of their result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any, dtype: type) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def weight(self, name: str, *shape: int, mean: float = 0, deviation: float = 0) -> str:
        values = self._random.normal(mean, deviation, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def linear(self, name: str, x: str, inputs: int, outputs: int) -> str:
        matrix = self.weight(f"{name}.weight", inputs, outputs, deviation=0.5 * inputs**-0.5)
        return self.op("Add", self.op("MatMul", x, matrix), self.weight(f"{name}.bias", outputs))

    def norm(self, name: str, x: str) -> str:
        scale = self.weight(f"{name}.weight", WIDTH, mean=1)
        return self.op("LayerNormalization", x, scale, self.weight(f"{name}.bias", WIDTH))

    def attention(self, name: str, x: str) -> str:
        def heads(part: str, order: list[int]) -> str:
            projected = self.linear(f"{name}.{part}", x, WIDTH, WIDTH)
            split = self.op("Reshape", projected, self.constant([0, 0, HEADS, -1], np.int64))
            return self.op("Transpose", split, perm=order)

        scores = self.op("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        scores = self.op("Mul", scores, self.constant((WIDTH / HEADS) ** -0.5, np.float32))
        scores = self.op("Add", scores, self.constant(_position_bias(), np.float32))
        mixed = self.op("MatMul", self.op("Softmax", scores), heads("value", [0, 2, 1, 3]))
        mixed = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        joined = self.op("Reshape", mixed, self.constant([0, 0, WIDTH], np.int64))
        return self.linear(f"{name}.output", joined, WIDTH, WIDTH)

    def block(self, name: str, x: str) -> str:
        x = self.op("Add", x, self.attention(f"{name}.attention", self.norm(f"{name}.norm1", x)))
        hidden = self.linear(f"{name}.up", self.norm(f"{name}.norm2", x), WIDTH, 4 * WIDTH)
        hidden = self.op("Relu", hidden)
        return self.op("Add", x, self.linear(f"{name}.down", hidden, 4 * WIDTH, WIDTH))


def _position_bias() -> Any:
    """Hides later characters and favours near ones, which learns faster than embeddings do."""
    distance = np.arange(CONTEXT)[:, None] - np.arange(CONTEXT)
    slopes = 2.0 ** (1 - np.arange(HEADS))
    return np.where(distance >= 0, -slopes[:, None, None] * distance, -1e9)


def build(vocabulary: int) -> onnx.ModelProto:
    builder = _Builder()
    x = builder.op("Gather", builder.weight("embedding", vocabulary, WIDTH, deviation=1), "text")
    for index in range(BLOCKS):
        x = builder.block(f"block{index}", x)
    logits = builder.linear("head", builder.norm("norm", x), WIDTH, vocabulary)
    graph = helper.make_graph(
        builder.nodes,
        "transformer",
        [helper.make_tensor_value_info("text", TensorProto.INT64, ["batch", CONTEXT])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", CONTEXT, vocabulary])],
        builder.weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
