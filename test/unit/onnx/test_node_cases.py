"""The node tests of the pinned `onnx` package: each gives the right values or is refused."""

import os
import re
import subprocess
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

PAGE = Path(__file__).parents[3] / "docs/reference/operators.md"
TYPES = {
    getattr(TensorProto, name)
    for name in ["BOOL", "INT8", "INT32", "INT64", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
}
DRAWS = {"Bernoulli", "Multinomial", "RandomUniformLike"}
NEEDS_CONSTANT = "must be constant"
# The limits that docs/reference/operators.md states, as the refusals word them.
STATED_LIMITS = re.compile(
    r"element type \w+ is (not supported|supported only)|training mode is not supported"
    r"|input \d of type int\d+ is not supported|at opset \d+"
)
# The expected values were computed in 16 bits, step by step; ours are f32 throughout.
ROUNDING = {"float16": 4e-3, "bfloat16": 3e-2}


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def operators_of(graph):
    for node in graph.node:
        yield node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        for attribute in node.attribute:
            yield from operators_of(attribute.g)


def has_supported_ports(graph):
    inputs = {port.type.tensor_type.elem_type for port in graph.input}
    outputs = {port.type.tensor_type.elem_type for port in graph.output}
    return inputs | outputs <= TYPES and TensorProto.DOUBLE not in outputs


def bind(model, constants):
    """A copy of `model` in which the given inputs are `Constant` nodes."""
    bound = onnx.ModelProto()
    bound.CopyFrom(model)
    del bound.graph.input[:]
    bound.graph.input.extend(port for port in model.graph.input if port.name not in constants)
    for name, values in constants.items():
        constant = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))
        bound.graph.node.insert(0, constant)
    return bound


def run_case(run_onnx, case):
    """Binds as few inputs as it must: none, then the shape-like ones, then all."""
    graph = case.model.graph
    if not has_supported_ports(graph):
        return run_onnx(case.model, {})
    values = map(to_array, case.data_sets[0][0])
    inputs = {port.name: array for port, array in zip(graph.input, values, strict=True)}
    later = dict(list(inputs.items())[1:])
    shape_like = {name: array for name, array in later.items() if array.ndim <= 1}
    for constants in ({}, shape_like, inputs):
        outcome = run_onnx(bind(case.model, constants), inputs)
        if NEEDS_CONSTANT not in (outcome.refusal or ""):
            break
    return outcome


def check_values(case, outcome):
    inputs, outputs = ([to_array(value) for value in values] for values in case.data_sets[0])
    # These keep the operator's expected values, which their own Log(ReduceSum(Exp)) rounds to zero.
    if re.fullmatch(r"test_logsoftmax_small_log_probability_.*_expanded.*", case.name):
        outputs = ReferenceEvaluator(case.model).run(None, {"x": inputs[0]})
    rounding = max(ROUNDING.get(array.dtype.name, 0) for array in inputs + outputs)
    for port, expected in zip(case.model.graph.output, outputs, strict=True):
        for actual in (outcome.imported[port.name], outcome.simplified[port.name]):
            assert actual.shape == expected.shape
            if expected.dtype.kind in "ib":
                np.testing.assert_array_equal(actual, expected, strict=True)
                continue
            with np.errstate(over="ignore"):
                rounded = actual.astype(expected.dtype)
            np.testing.assert_allclose(
                rounded.astype(np.float64),
                expected.astype(np.float64),
                rtol=max(case.rtol, rounding),
                atol=max(case.atol, rounding),
            )


def judge(run_onnx, case, documented):
    outcome = run_case(run_onnx, case)
    if outcome.refusal is None:
        # These expect NumPy's numbers; test_import.py and test_draws.py check ours.
        drops = "training_dropout" in case.name and "zero_ratio" not in case.name
        if drops or DRAWS & set(operators_of(case.model.graph)):
            return "random"
        check_values(case, outcome)
        return "passed"
    assert "model.onnx: " in outcome.refusal
    assert "not supported" in outcome.refusal or "supported only" in outcome.refusal
    graph = case.model.graph
    if has_supported_ports(graph) and set(operators_of(graph)) <= documented:
        assert STATED_LIMITS.search(outcome.refusal), outcome.refusal
    return "refused"


def test_the_page_is_current():
    tool = Path(os.environ["NEBULA_BIN_DIR"]).parent / "test/bin/onnx-operators"
    assert PAGE.read_text() == subprocess.check_output(tool, text=True), "see its first line"


def test_every_case_is_right_or_refused(run_onnx, documented_operators):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    verdicts, exercised, failures = Counter(), set(), []
    for case in cases:
        try:
            verdict = judge(run_onnx, case, documented_operators)
        except AssertionError as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:400]}")
            continue
        verdicts[verdict] += 1
        if verdict == "passed":
            exercised.update(operators_of(case.model.graph))
    print(f"{len(cases)} cases: {dict(verdicts)}")
    assert not failures, "\n".join(failures)
    # The cases of the sequence operators have sequences as ports; test_import.py covers them.
    assert all("Sequence" in name for name in documented_operators - exercised - DRAWS)
