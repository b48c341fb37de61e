"""Dependencies run one way, the runtime stands without the compiler and Python, and the names of
tasks and devices stay where they are declared."""

import ast
import os
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path

import pytest

from nebula.declarations import DECLARATIONS

ROOT = Path(__file__).parents[3]
COMPILER = ["ir/", "mlir/", "llvm/"]
SETTINGS = ["runtime/format/Settings.h", "runtime/format/Keys.h"]
DEVICE = ["runtime/device/"]
TRAITS = "backends/Traits.h"
BACKEND = "backends/{backend}/"

# What a file may include besides support/, by the first pattern that matches it.
ALLOWED = {
    "support/*": [],
    "ir/*": COMPILER,
    "passes/*": ["passes/", TRAITS, *COMPILER],
    "frontends/onnx/*": ["frontends/onnx/", *COMPILER],
    "frontends/job/*": ["frontends/job/", TRAITS, *COMPILER, *SETTINGS],
    "runtime/*": ["runtime/"],
    "backends/reference/*": [BACKEND, *COMPILER],
    "backends/fusion/*": ["backends/fusion/", *COMPILER],
    "backends/onnx/*": ["backends/onnx/", *COMPILER],
    # What an accelerator cannot do, its host does.
    "backends/npu/*": [
        BACKEND,
        "backends/cpu/",
        "backends/Compilers.h",
        TRAITS,
        "backends/onnx/Export.h",
        *COMPILER,
        *DEVICE,
    ],
    "backends/*/compiler/*": [
        BACKEND,
        "backends/Compilers.h",
        TRAITS,
        "backends/fusion/",
        *COMPILER,
        *DEVICE,
    ],
    "backends/*/*": [BACKEND, TRAITS, *DEVICE],
    "backends/*": ["backends/", *COMPILER, *DEVICE],
    "machine/*": ["machine/", "backends/", "runtime/"],
    "bundle/*": ["bundle/", "frontends/job/", "runtime/format/", *COMPILER],
    "driver/*": ["driver/", "frontends/", "passes/", "bundle/", "backends/", "runtime/", *COMPILER],
    "tools/neb-run/*": ["tools/neb-run/", "machine/", "runtime/"],
    "tools/neb-opt/*": ["passes/", *COMPILER],
    "tools/*": ["tools/", "driver/"],
}
GUARDED = ("ir/", "mlir/", "llvm/", "passes/", "frontends/", "runtime/", "backends/", "bundle/")
GUARDED += ("machine/", "driver/", "tools/", "test/")

# Libraries that stay in one folder.
CONFINED = {
    r"(boost/)?asio": "runtime/net/",
    r"(oneapi/)?dnnl": "backends/cpu/",
    r"curl/": "runtime/fetch/Hub.cpp",
    r"mpi\.h": "runtime/cluster/",
    r"onnx/": ("frontends/onnx/", "backends/onnx/"),
    r"toml\+\+/": "frontends/job/",
}


DEVICES = ("cpu", "cuda", "npu")
# These ask for a device's traits.
DEVICE_BLIND = ("passes/", "frontends/", "driver/", "bundle/", "tools/neb-")
# It lists the devices that it tries.
DOCTOR = "frontends/python/nebula/doctor/devices.py"


def sources(*suffixes):
    """Each such file of the product, with its text."""
    for folder in {pattern.split("/")[0] for pattern in ALLOWED}:
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in suffixes:
                yield str(file.relative_to(ROOT)), file.read_text()


def includes():
    """Each source file of the product, with each header that it names."""
    for file, text in sources(".h", ".cpp"):
        for header in re.findall(r'^#include ["<](.*)[">]', text, re.MULTILINE):
            yield file, header


def strings_in_cpp(text, names):
    """Those of `names` that stand in quotes, also within a longer string, outside comments."""
    code = re.sub(r"^\s*//.*", "", text, flags=re.MULTILINE)
    return [name for name in names if re.search(rf'"{name}\\?"', code)]


def devices_in_python(text):
    """The devices' names among its strings, but for PyTorch's argument `device=`."""
    nodes = list(ast.walk(ast.parse(text)))
    exempt = [
        node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "device"
    ]
    constants = (node for node in nodes if isinstance(node, ast.Constant) and node not in exempt)
    return [node.value for node in constants if node.value in DEVICES]


def may_include(file, header):
    if any(re.match(name, header) and not file.startswith(home) for name, home in CONFINED.items()):
        return False
    if not header.startswith(GUARDED):
        return True
    allowed = next(ALLOWED[pattern] for pattern in ALLOWED if fnmatch(file, pattern))
    return header.startswith(tuple(start.format(backend=file.split("/")[1]) for start in allowed))


def test_includes_run_one_way():
    found = list(includes())
    assert ("frontends/job/Job.cpp", "frontends/job/Job.h") in found
    assert [(file, header) for file, header in found if not may_include(file, header)] == []


@pytest.mark.parametrize(
    ("file", "header"),
    [
        ("frontends/job/Job.cpp", "frontends/onnx/OnnxModel.h"),
        ("frontends/onnx/Import.cpp", "passes/Passes.h"),
        ("backends/cpu/runtime/Gemm.cpp", "llvm/ADT/ArrayRef.h"),
        ("backends/cpu/compiler/Fuse.cpp", "backends/reference/Program.h"),
        ("runtime/engine/Engine.cpp", "asio.hpp"),
        ("bundle/Bundle.cpp", "passes/Passes.h"),
        ("bundle/Bundle.cpp", "driver/Compile.h"),
        ("passes/Pipeline.cpp", "backends/Compilers.h"),
        ("frontends/job/Topology.cpp", "backends/cuda/Target.h"),
        ("driver/Compile.cpp", "tools/neb-compile/Commands.h"),
    ],
)
def test_the_rules_refuse_the_other_way(file, header):
    assert not may_include(file, header)


def test_the_bundle_writer_runs_no_pass():
    texts = {file: text for file, text in sources(".h", ".cpp") if file.startswith("bundle/")}
    assert texts
    assert [file for file, text in texts.items() if re.search("PassManager|mlir/Pass/", text)] == []


def test_no_cpp_source_names_a_task():
    # A name without a hyphen may also be an ordinary word.
    compounds = [name for name in DECLARATIONS if "-" in name]
    found = {
        file: strings_in_cpp(text, DECLARATIONS) + [name for name in compounds if name in text]
        for file, text in sources(".h", ".cpp", ".td")
    }
    assert {file: names for file, names in found.items() if names} == {}


def test_no_pass_or_frontend_names_a_device():
    found = {
        file: devices_in_python(text) if file.endswith(".py") else strings_in_cpp(text, DEVICES)
        for file, text in sources(".h", ".cpp", ".py")
        if file.startswith(DEVICE_BLIND)
    }
    assert set(found.pop(DOCTOR)) == set(DEVICES)
    assert {file: names for file, names in found.items() if names} == {}


def test_names_are_found_in_code_and_not_in_comments():
    text = '// "cpu"\nif (device == "cuda")\n  fail("set device = \\"npu\\"");'
    assert strings_in_cpp(text, DEVICES) == ["cuda", "npu"]
    assert devices_in_python('f(device="cpu")  # "npu"\nok = device in ("cuda",)') == ["cuda"]


def test_neb_run_links_neither_llvm_nor_python():
    binary = Path(os.environ["NEBULA_BIN_DIR"], "neb-run")
    libraries = subprocess.check_output(["ldd", binary], text=True)
    assert "libc.so" in libraries
    assert not re.findall(r"^\s*lib(?:LLVM|MLIR|python|torch|mpi)\S*", libraries, re.MULTILINE)
    symbols = subprocess.check_output(["nm", "--demangle", binary], text=True)
    assert "neb::" in symbols
    assert not re.findall(r"\b(?:llvm::|mlir::|Py_Init)\w*", symbols)
