"""`neb-translate --to-onnx`: stages pass ONNX's checker, and ONNX Runtime gives their values."""

import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
from safetensors.numpy import load_file

import families
import pytorch_reference as pytorch
from harness import nebula, tool, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

DTYPES = {"BOOL": bool, "I8": "i1", "I32": "i4", "I64": "i8", "F16": "f2", "F32": "f4"}
DTYPES["BF16"] = ml_dtypes.bfloat16


def run(*command, text=None, status=0):
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def export(text, folder):
    """The files, in the order of their stages."""
    lines = run(tool("neb-translate"), "-", "--to-onnx", folder, text=text).stdout.splitlines()
    for line in lines:
        onnx.checker.check_model(line, full_check=True)
        assert {node.domain for node in onnx.load(line).graph.node} <= {""}
    return list(map(Path, lines))


def evaluate(file, tensors):
    """Runs a model on those of `tensors` that it names, and adds its outputs to them."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    graph, binding = onnx.load(file).graph, session.io_binding()

    def describe(port):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        return [axis.dim_value for axis in port.type.tensor_type.shape.dim], dtype

    # ONNX Runtime knows bfloat16 in NumPy's memory only by its address.
    def bind(method, port, array):
        tensors[port.name] = array
        method(port.name, "cpu", 0, port.type.tensor_type.elem_type, array.shape, array.ctypes.data)

    for port in graph.input:
        shape, dtype = describe(port)
        is_sum = port.name + ":next" in (output.name for output in graph.output)
        given = tensors.get(port.name, np.zeros(shape)) if is_sum else tensors[port.name]
        assert list(given.shape) == shape
        bind(binding.bind_input, port, np.array(given, dtype, order="C"))
    for port in graph.output:
        bind(binding.bind_output, port, np.empty(*describe(port)))
    session.run_with_iobinding(binding)


def factor_matrices(file, tensors):
    """Does the SVDs whose results a model takes, as a vendor's host code would."""
    for port in onnx.load(file).graph.input:
        if match := re.fullmatch(r"(.*:svd\d+)\.(left|values|right)", port.name):
            factors = np.linalg.svd(tensors[match[1]].astype(float))
            whole = factors[["left", "values", "right"].index(match[2])]
            sizes = port.type.tensor_type.shape.dim
            tensors[port.name] = whole[tuple(slice(axis.dim_value) for axis in sizes)]


def assert_close(actual, expected, tolerance, name):
    """The measure of `neb-run --self-test`."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype.kind in "bi":
        np.testing.assert_array_equal(actual, expected, name)
    elif expected.size:
        actual, expected = actual.astype(float), expected.astype(float)
        typical = min(1, np.sqrt(np.mean(np.where(np.isfinite(expected), expected, 0) ** 2)))
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * typical, err_msg=name)


def check_group(folder, group):
    text = (folder / f"ir/{group}.mlir").read_text()
    files = export(text, folder / group)
    stored = {
        name: np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(
            (folder / f"cases/{group}.safetensors").read_bytes()
        )
    }
    tolerances = (folder / f"ir/{group}/tolerances.txt").read_text().split()
    stages = text.split("neb.stage ")[1:]
    for entry, (stage, tolerance) in enumerate(zip(stages, tolerances, strict=True)):

        def tensors_of(role, entry=entry):
            count = sum(key.startswith(f"{entry}.{role}.") for key in stored)
            return [stored[f"{entry}.{role}.{index}"] for index in range(count)]

        name = stage.split('"')[1]
        variables = list(dict.fromkeys(re.findall(r"(?:neb\.read|to) @(\w+)", stage)))
        tensors = {f"{name}.{index}": each for index, each in enumerate(tensors_of("argument"))}
        tensors |= zip(variables, tensors_of("variable"), strict=True)
        for file in files:
            if file.name.partition(".")[0] == name and onnx.load(file).graph.output:
                factor_matrices(file, tensors)
                evaluate(file, tensors)
        for index, expected in enumerate(tensors_of("result")):
            assert_close(tensors[f"{name}:{index}"], expected, float(tolerance), f"{name}:{index}")
        for variable, expected in zip(variables, tensors_of("next"), strict=True):
            actual = tensors.get(f"{variable}:next", tensors[variable])
            assert_close(actual, expected, float(tolerance), f"{name} {variable}")


@pytest.mark.soak
def test_conformance_cases(tmp_path):
    run(tool("../test/bin/neb-write-self-test"), tmp_path, "ir")
    groups = sorted(file.stem for file in tmp_path.glob("cases/*"))
    assert {"attention", "codecs", "sweep_binary", "random_0"} <= set(groups)
    for group in groups:
        check_group(tmp_path, group)


def test_berts_stages_give_pytorchs_loss_and_gradients(tmp_path):
    family = families.BERT
    family.save(tmp_path)
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": 1, "micro_batches": 1},
        **topology(2),
    )
    graph = Inputs(jobs.load(job)).model.graph
    nebula("compile", job, "--out", tmp_path / "bundles")
    assert export((tmp_path / "bundles/rented/stages.mlir").read_text(), tmp_path / "rented")
    imported = run(tool("neb-translate"), "--job", job, "--onnx", graph).stdout
    files = export(run(tool("neb-opt"), "--neb-pipeline", text=imported).stdout, tmp_path / "all")
    phases = {file.name.partition(".")[0] for file in files}
    assert phases >= {"forward", "input_gradient", "weight_gradient", "update", "evaluation"}

    batch = {name: rows[: pytorch.BATCH_SIZE] for name, rows in family.rows().items()}
    tensors = {name: rows.numpy() for name, rows in batch.items()}
    tensors["row_weights"] = np.ones(pytorch.BATCH_SIZE)
    for weights in tmp_path.glob("bundles/*/weights.safetensors"):
        tensors |= load_file(weights)
    for file in files:
        if file.parent.name.endswith(".train"):
            evaluate(file, tensors)

    model, targets = family.build(), tensors["neb.targets:next"]
    loss = pytorch.loss_of(model, batch)
    loss.backward()
    assert tensors["neb.loss_sum:next"] / targets == pytest.approx(loss.item(), rel=1e-5)
    sums = (re.fullmatch(r"(.*)\.gradient\.\d+:next", name) for name in tensors)
    pytorch.assert_same_gradients(
        {match[1]: tensors[match[0]] / targets for match in sums if match},
        {name: weight.grad.numpy() for name, weight in model.named_parameters()},
    )


@pytest.mark.parametrize(
    ("text", "words"), [("module {}", "has no stages"), ("neb.stag", "error: -:1")]
)
def test_what_holds_no_stages_is_refused(text, words, tmp_path):
    command = [tool("neb-translate"), "-", "--to-onnx", tmp_path]
    assert words in run(*command, text=text, status=2).stderr
