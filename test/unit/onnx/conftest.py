"""Runs ONNX models through the importer, the simplifier and the reference interpreter."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy


@dataclass
class Outcome:
    refusal: str | None = None
    imported: dict[str, np.ndarray] = field(default_factory=dict)
    simplified: dict[str, np.ndarray] = field(default_factory=dict)
    ir: str = ""

    def count(self, op):
        return len(self.lines(op))

    def lines(self, op):
        return re.findall(rf"neb\.{op}\b.*", self.ir)

    def variables(self, kind):
        return set(re.findall(rf'neb\.variable {kind} @"?([^" ]+)', self.ir))

    def assert_matches(self, expected, **tolerances):
        assert self.refusal is None, self.refusal
        for stage in (self.imported, self.simplified):
            for name, values in expected.items():
                assert stage[name].shape == values.shape
                np.testing.assert_allclose(stage[name], values, **tolerances)


class Runner:
    """Talks to one `onnx-run` process, and starts another after a crash."""

    def __init__(self, folders):
        self.folders = folders
        self.process = None

    def __call__(self, model, inputs):
        """`model` is a ModelProto, a file's bytes, or the path of a `model.onnx`."""
        if isinstance(model, Path):
            folder = model.parent
        else:
            folder = self.folders()
            contents = model if isinstance(model, bytes) else model.SerializeToString()
            (folder / "model.onnx").write_bytes(contents)
        tensors = {name: np.array(values, order="C") for name, values in inputs.items()}
        safetensors.numpy.save_file(tensors, folder / "inputs.safetensors")
        refusal = folder / "refused.txt"
        refusal.unlink(missing_ok=True)
        self.send(folder)
        if refusal.exists():
            return Outcome(refusal.read_text(errors="replace"))
        return Outcome(
            imported=safetensors.numpy.load_file(folder / "imported.safetensors"),
            simplified=safetensors.numpy.load_file(folder / "simplified.safetensors"),
            ir=(folder / "simplified.mlir").read_text(),
        )

    def send(self, folder):
        if self.process is None:
            tool = Path(os.environ["NEBULA_BIN_DIR"]).parent / "test/bin/onnx-run"
            self.process = subprocess.Popen(
                tool, stdin=subprocess.PIPE, stdout=subprocess.PIPE, errors="replace"
            )
        print(folder, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline().strip()
        if not answer:
            self.close()
        assert answer == str(folder), f"{folder}: {answer or 'onnx-run crashed'}"

    def close(self):
        if self.process is not None:
            self.process.communicate()
        self.process = None


@pytest.fixture(scope="session")
def run_onnx(tmp_path_factory):
    root = tmp_path_factory.mktemp("onnx")
    numbers = iter(range(10**9))

    def new_folder():
        folder = root / str(next(numbers))
        folder.mkdir()
        return folder

    runner = Runner(new_folder)
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def documented_operators():
    page = Path(__file__).parents[3] / "docs/reference/operators.md"
    return set(re.findall(r"^\| `(\w+)`", page.read_text(), re.MULTILINE))
