"""A perceptron of four layers, as an ONNX model."""

from itertools import pairwise

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

FEATURES = 8
CLASSES = 3


def build(dtype=np.float32):
    random = np.random.default_rng(0)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes, weights, x = [helper.make_node("Cast", ["x"], ["input"], to=element)], [], "input"
    for layer, shape in enumerate(pairwise([FEATURES, 16, 16, 16, CLASSES])):
        matrix, bias = f"layer{layer}.weight", f"layer{layer}.bias"
        weights.append(numpy_helper.from_array(random.normal(0, 0.3, shape).astype(dtype), matrix))
        weights.append(numpy_helper.from_array(np.zeros(shape[1], dtype), bias))
        if layer:
            nodes.append(helper.make_node("Tanh", [x], [x := f"hidden{layer}"], f"tanh{layer}"))
        nodes.append(
            helper.make_node("Gemm", [x, matrix, bias], [x := f"y{layer}"], f"gemm{layer}")
        )
    nodes.append(helper.make_node("Cast", [x], ["logits"], to=TensorProto.FLOAT))
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", FEATURES])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def score(model_file, data_file):
    """The loss and accuracy that ONNX Runtime finds."""
    rows = load_file(data_file)
    (logits,) = onnxruntime.InferenceSession(model_file).run(None, {"x": rows["x"]})
    chosen = logits[np.arange(len(logits)), rows["labels"]]
    return {
        "loss": float(np.mean(np.logaddexp.reduce(logits, axis=1) - chosen)),
        "accuracy": float(np.mean(logits.argmax(1) == rows["labels"])),
    }
