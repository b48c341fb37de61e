"""Dependencies run one way, and the runtime stands without the compiler and Python."""

import os
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
COMPILER = ["ir/", "mlir/", "llvm/"]
SETTINGS = ["runtime/format/Settings.h", "runtime/format/Keys.h"]
DEVICE = ["runtime/device/"]
TOOLS = ["tools/", "bundle/", "frontends/", "passes/", "backends/Backends.h", *COMPILER]
BACKEND = "backends/{backend}/"

# What a file may include besides support/, by the first pattern that matches it.
ALLOWED = {
    "support/*": [],
    "ir/*": COMPILER,
    "passes/*": ["passes/", *COMPILER],
    "frontends/onnx/*": ["frontends/onnx/", *COMPILER],
    "frontends/job/*": ["frontends/job/", *COMPILER, *SETTINGS],
    "runtime/*": ["runtime/"],
    "backends/reference/*": [BACKEND, *COMPILER],
    "backends/fusion/*": ["backends/fusion/", *COMPILER],
    "backends/onnx/*": ["backends/onnx/", *COMPILER],
    "backends/*/compiler/*": [
        BACKEND,
        "backends/Backends.h",
        "backends/fusion/",
        "backends/onnx/Export.h",
        *COMPILER,
        *DEVICE,
    ],
    "backends/*/*": [BACKEND, *DEVICE],
    "backends/*": ["backends/", *COMPILER, *DEVICE],
    "bundle/*": [
        *["bundle/", "frontends/job/", "passes/", "backends/Backends.h", "runtime/format/"],
        *COMPILER,
    ],
    "tools/neb-run/*": ["tools/neb-run/", "runtime/"],
    "tools/neb-compile/*": [
        *TOOLS,
        "runtime/checkpoint/CarryOver.h",
        "runtime/checkpoint/JsonFile.h",
        "backends/HostSpeed.h",
    ],
    "tools/neb-translate/*": [*TOOLS, "backends/onnx/Export.h"],
    "tools/*": TOOLS,
}
GUARDED = ("ir/", "mlir/", "llvm/", "passes/", "frontends/", "runtime/", "backends/", "bundle/")
GUARDED += ("tools/", "test/")

# Libraries that stay in one folder.
CONFINED = {
    r"(boost/)?asio": "runtime/net/",
    r"(oneapi/)?dnnl": "backends/cpu/",
    r"mpi\.h": "runtime/cluster/",
    r"onnx/": ("frontends/onnx/", "backends/onnx/"),
    r"toml\+\+/": "frontends/job/",
}


def includes():
    """Each source file of the product, with each header that it names."""
    for folder in {pattern.split("/")[0] for pattern in ALLOWED}:
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".h", ".cpp"):
                for header in re.findall(r'^#include ["<](.*)[">]', file.read_text(), re.MULTILINE):
                    yield str(file.relative_to(ROOT)), header


def may_include(file, header):
    if any(re.match(name, header) and not file.startswith(home) for name, home in CONFINED.items()):
        return False
    if not header.startswith(GUARDED):
        return True
    allowed = next(ALLOWED[pattern] for pattern in ALLOWED if fnmatch(file, pattern))
    return header.startswith(tuple(start.format(backend=file.split("/")[1]) for start in allowed))


def test_includes_run_one_way():
    found = list(includes())
    assert ("bundle/Bundle.h", "backends/Backends.h") in found
    assert [(file, header) for file, header in found if not may_include(file, header)] == []


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("frontends/job/Job.cpp", "frontends/onnx/OnnxModel.h"),
        ("frontends/onnx/Import.cpp", "passes/Passes.h"),
        ("backends/cpu/runtime/Gemm.cpp", "llvm/ADT/ArrayRef.h"),
        ("backends/cpu/compiler/Fuse.cpp", "backends/reference/Program.h"),
        ("runtime/engine/Engine.cpp", "asio.hpp"),
    ],
)
def test_the_rules_refuse_the_other_way(file, header):
    assert not may_include(file, header)


def test_neb_run_links_neither_llvm_nor_python():
    binary = Path(os.environ["NEBULA_BIN_DIR"], "neb-run")
    libraries = subprocess.check_output(["ldd", binary], text=True)
    assert "libc.so" in libraries
    assert not re.findall(r"^\s*lib(?:LLVM|MLIR|python|torch|mpi)\S*", libraries, re.MULTILINE)
    symbols = subprocess.check_output(["nm", "--demangle", binary], text=True)
    assert "neb::" in symbols
    assert not re.findall(r"\b(?:llvm::|mlir::|Py_Init)\w*", symbols)
