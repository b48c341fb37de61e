"""`neb-run --self-test`, on the cases that the build leaves beside it."""

import hashlib
import re
import shutil
import subprocess

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from harness import tool


def self_test(*arguments, status):
    command = [tool("neb-run"), "--self-test", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def folder(tmp_path):
    """A copy in another place, with one group of cases."""
    copy = shutil.copytree(tool("../share/nebula/self-test"), tmp_path / "cases")
    for file in copy.glob("cases/*"):
        if file.stem != "variables":
            file.unlink()
    return copy


def test_the_processor_passes():
    output = self_test("--device", "cpu", status=0)
    assert "cpu attention: " in output
    assert " cases passed, 0 failed" in output


def test_a_wrong_value_fails_and_is_named(folder):
    file = folder / "cases/variables.safetensors"
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    tensors = load_file(file)
    tensors["0.next.0"][1, 2] += 0.01
    save_file(tensors, file, metadata)
    output = self_test(folder, status=1)
    assert f"{metadata['0']}: in variable 0, F32[40, 24], element 26 is" in output
    assert "1 FAILED" in output


def test_a_damaged_program_fails(folder):
    (folder / "cpu/variables/kernels.so").write_bytes(b"")
    assert "is damaged" in self_test(folder, status=1)


def test_a_crash_does_not_hide_the_later_groups(folder):
    shutil.copy(tool("../share/nebula/self-test/cases/matmul.safetensors"), folder / "cases")
    library, program = folder / "cpu/matmul/kernels.so", folder / "cpu/matmul/program.pb"

    def digest():
        return hashlib.sha256(library.read_bytes()).hexdigest().encode()

    before = digest()
    source = "__attribute__((constructor)) void crash(void) { __builtin_trap(); }"
    command = ["clang-22", "-shared", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    program.write_bytes(program.read_bytes().replace(before, digest()))
    output = self_test(folder, "--device", "cpu", status=1)
    assert "cpu matmul: 0 passed, 1 FAILED\n  its process was ended by a signal" in output
    assert re.search(r"cpu variables: [1-9]\d* passed\n", output)


def test_an_absent_device_is_no_pass(folder, monkeypatch):
    monkeypatch.setenv("NEBULA_OPENVINO", str(folder))
    assert "npu.NPU: absent: " in self_test(folder, status=0)
    assert "nothing was tested" in self_test(folder, "--device", "npu", status=2)
    assert "holds no self-test" in self_test(folder / "cpu", status=2)
