"""Configures the lit suites, whose folders mirror the source tree."""

# ruff: noqa: F821 (lit provides `config`)
import os
from pathlib import Path

import lit.formats

build = Path(config.nebula_build_dir)

config.name = "Nebula"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs", "bench", "conformance", "e2e", "sim", "unit"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(build / "test")
config.environment["PATH"] = os.pathsep.join(
    [str(build / "bin"), str(build / "test/bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
