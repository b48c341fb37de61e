"""Tries a device as a job would use it: compiles a tiny model, trains it, and checks the losses.

So the linker, the drivers and the libraries are found by the code that will need them, and what is
wrong is told in that code's words.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from nebula import job as jobs
from nebula import tools
from nebula.doctor.finding import Finding, Verdict, lacking
from nebula.errors import NebulaError
from nebula.training import mpirun, records

# The keys of a [[cloud]] that decide what its machine must have.
_HARDWARE_KEYS = ("device", "arch", "target", "npu_target")
# Code for sm_80 runs on every card that Nebula supports.
_OPTIONAL: dict[str, dict[str, Any]] = {
    "cuda": {"device": "cuda", "arch": "sm_80"},
    "npu": {"device": "npu"},
    "mpi": {"device": "cpu", "replicas": 2},
}
_STEPS, _RATE, _ROWS, _WIDTH = 2, 2.0, 8, 16
_TOLERANCE = 0.01  # an NPU computes in fp16
_MOST_SECONDS = 120

_JOB = f"""\
model = {{ source = "model.onnx", loss = "mse" }}
data = {{ train = "rows.safetensors" }}

[train]
steps = {_STEPS}
batch_size = {_ROWS}
optimizer = "sgd"
learning_rate = {_RATE}
lr_schedule = "constant"
clip_norm = 0

[[cloud]]
name = "trial"
threads = 1
speed = 1
"""

_random = np.random.default_rng(0)
_X, _LABELS = _random.uniform(-1, 1, (2, _ROWS, _WIDTH)).astype(np.float32)
_WEIGHT = _random.normal(0, 0.2, (_WIDTH, _WIDTH)).astype(np.float32)


def check_machine() -> Iterator[Finding]:
    yield _check("cpu", {"device": "cpu"}, is_needed=True)
    for name, keys in _OPTIONAL.items():
        yield _check(name, keys, is_needed=False)


def check_clouds(job: jobs.Job, only: str | None) -> Iterator[Finding]:
    """Without `only` that is every cloud, since `nebula train` runs them all here."""
    for cloud, settings in zip(job.clouds, job.settings["cloud"], strict=True):
        if only in (None, cloud.name):
            keys = {key: settings[key] for key in _HARDWARE_KEYS if settings[key]}
            keys |= {"replicas": 2} if cloud.ranks > 1 else {}
            yield _check(f"cloud {cloud.name}", keys, is_needed=True)


def _check(subject: str, keys: Mapping[str, Any], *, is_needed: bool) -> Finding:
    try:
        with tempfile.TemporaryDirectory(prefix="nebula-doctor-") as scratch:
            losses = _train(Path(scratch), keys)
    except NebulaError as failure:
        return lacking(subject, str(failure), is_needed=is_needed)
    expected = _expected_losses()
    if len(losses) != _STEPS or not np.allclose(losses, expected, rtol=_TOLERANCE, atol=0):
        text = f"a tiny model's losses are {losses}, not {expected}; run `neb-run --self-test`"
        return Finding(Verdict.FAILED, subject, text)
    ranks = ", as two ranks under mpirun" if "replicas" in keys else ""
    return Finding(Verdict.OK, subject, f"a tiny model trains correctly on {keys['device']}{ranks}")


def _train(folder: Path, keys: Mapping[str, Any]) -> list[float]:
    onnx.save(_model(), folder / "model.onnx")
    save_file({"x": _X, "labels": _LABELS}, folder / "rows.safetensors")
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    (folder / "job.toml").write_text(_JOB + "".join(lines))
    cloud = jobs.Cloud("trial", replicas=keys.get("replicas", 1))
    launcher = mpirun.command(cloud) if cloud.ranks > 1 else []
    _call(tools.find("neb-compile"), folder / "job.toml", f"--out={folder / 'bundles'}")
    _call(*launcher, tools.find("neb-run"), folder / "bundles/trial", f"--out={folder / 'run'}")
    return [step["loss"] for step in records.read(folder / "run/metrics.jsonl")]


def _call(*command: str | Path) -> None:
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NebulaError(f"{name} did not end within {_MOST_SECONDS} s") from None
    if result.returncode != 0:
        cause = result.stderr.rpartition("error: ")[2].strip().partition("\n")[0]
        raise NebulaError(cause or f"{name} ended with status {result.returncode}")


def _model() -> onnx.ModelProto:
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["rows", _WIDTH]) for n in "xy")
    graph = helper.make_graph(nodes, "trial", [x], [y], [numpy_helper.from_array(_WEIGHT, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def _expected_losses() -> list[float]:
    weight, losses = _WEIGHT.astype(np.float64), []
    for _ in range(_STEPS):
        y = np.tanh(_X @ weight)
        losses.append(float(np.mean((y - _LABELS) ** 2)))
        weight -= _RATE * _X.T @ (2 * (y - _LABELS) * (1 - y**2)) / y.size
    return losses
