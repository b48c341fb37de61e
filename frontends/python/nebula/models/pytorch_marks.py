"""Exports as functions of the domain `nebula` what the compiler must know by name.

docs/reference/onnx.md says what they mean. Each has a body of standard operators too, by which
other programs run it.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import onnx
import torch

_DOMAIN = "nebula"
_BODIES = {
    "AtStart": "(rows) => (result) { result = Identity (rows) }",
    "WholeBatch": "(rows) => (result) { result = Identity (rows) }",
    "GatedDelta": """(queries, keys, values, decays, strengths) => (result) {
        shaped = Einsum <equation = "bhld,bhle->bhde"> (keys, values)
        zeros = Sub (shaped, shaped)
        last, result = Scan <
            num_scan_inputs = 5, scan_input_axes = [2, 2, 2, 2, 2], scan_output_axes = [2],
            body = step (float[B, H, D, E] state, float[B, H, D] query, float[B, H, D] key,
                         float[B, H, E] value, float[B, H, 1] decay, float[B, H, 1] strength)
                => (float[B, H, D, E] next, float[B, H, E] out) {
            factor = Exp (decay)
            faded = Einsum <equation = "bhde,bhx->bhde"> (state, factor)
            known = Einsum <equation = "bhde,bhd->bhe"> (faded, key)
            error = Sub (value, known)
            change = Mul (error, strength)
            news = Einsum <equation = "bhd,bhe->bhde"> (key, change)
            next = Add (faded, news)
            out = Einsum <equation = "bhde,bhd->bhe"> (next, query)
        }> (zeros, queries, keys, values, decays, strengths)
    }""",
}
# Every family with linear attention has its own copy of this function in its module, and some
# releases keep that in the layers under the second name.
_DELTA_RULE, _DELTA_RULE_OF_LAYER = "torch_chunk_gated_delta_rule", "chunk_gated_delta_rule"


class _Call(torch.autograd.Function):  # type: ignore[misc]
    """A node whose result is like its input number `like`."""

    @staticmethod
    def forward(context: Any, name: str, like: int, *inputs: Any) -> Any:
        return inputs[like].clone()

    @staticmethod
    def symbolic(graph: Any, name: str, like: int, *inputs: Any) -> Any:
        return graph.op(f"{_DOMAIN}::{name}", *inputs).setType(inputs[like].type())


def _call(name: str, *inputs: Any, like: int = 0) -> Any:
    if not torch.compiler.is_exporting():
        return _Call.apply(name, like, *inputs)
    result = inputs[like]
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::{name}", inputs, dtype=result.dtype, shape=result.shape, version=1
    )


def whole_batch(rows: Any) -> Any:
    return _call("WholeBatch", rows)


def at_start(rows: Any) -> Any:
    return _call("AtStart", rows)


@contextmanager
def naming_delta_rule(model: Any) -> Iterator[None]:
    """Meanwhile the model can be exported, but computes nothing of use."""
    owners = {(sys.modules[type(layer).__module__], _DELTA_RULE) for layer in model.modules()}
    owners |= {(layer, _DELTA_RULE_OF_LAYER) for layer in model.modules()}
    with ExitStack() as stack:
        for owner, name in owners:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, _delta_rule))
        yield


def define_functions(model: onnx.ModelProto, opset: int) -> None:
    for name in sorted({node.op_type for node in model.graph.node if node.domain == _DOMAIN}):
        header = f'<domain: "{_DOMAIN}", opset_import: ["" : {opset}]>'
        model.functions.append(onnx.parser.parse_function(f"{header} {name} {_BODIES[name]}"))


def _delta_rule(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Any, None]:
    """Positions come before heads here, and after them in the function."""
    if use_qk_l2norm_in_kernel:
        query, key = (it * ((it * it).sum(-1, keepdim=True) + 1e-6).rsqrt() for it in (query, key))
    query = query * int(query.shape[3]) ** -0.5
    if (group := int(value.shape[2]) // int(key.shape[2])) > 1:
        query, key = (
            it[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for it in (query, key)
        )
    inputs = (query, key, value, g[..., None], beta[..., None])
    return _call("GatedDelta", *(it.transpose(1, 2) for it in inputs), like=2).transpose(1, 2), None
