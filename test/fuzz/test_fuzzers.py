"""Runs each libFuzzer target of `cmake --workflow --preset fuzz` for five minutes of CPU time.

The corpus stays in the build folder, so each run goes on from the last. A finding is left there
too: mend it, and copy its file to findings/<target>/, which later runs start from.
"""

import os
import re
import signal
import subprocess
import time
import warnings
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build-asan"
SECONDS = float(os.environ.get("NEBULA_FUZZ_SECONDS", 300))
TARGETS = sorted(file.name.removesuffix("Fuzzer.cpp") for file in HERE.glob("*Fuzzer.cpp"))


def write_operator_cases(corpus):
    """The ONNX project's tests, with small later inputs as constants that a mutation can reach."""
    import numpy as np
    from onnx import helper
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        for port, value in list(zip(graph.input, case.data_sets[0][0], strict=True))[1:]:
            if isinstance(value, np.ndarray | np.generic) and value.size <= 8:
                element = port.type.tensor_type.elem_type
                if value.dtype in (np.int32, np.int64, np.float32, np.bool_):
                    values = value.flatten().tolist()
                    graph.initializer.append(
                        helper.make_tensor(port.name, element, value.shape, values)
                    )
        if case.model.ByteSize() < 2000:
            (corpus / case.name).write_bytes(case.model.SerializeToString())


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@pytest.mark.soak
@pytest.mark.parametrize("target", TARGETS)
def test_no_finding(target):
    program, folder = BUILD / f"test/bin/{target}Fuzzer", BUILD / "fuzz" / target
    if not program.exists():
        pytest.skip("`tools/dev soak test/fuzz` builds the fuzzers")
    corpus, log = folder / "corpus", folder / "log"
    if not corpus.exists():
        corpus.mkdir(parents=True)
        if target == "Onnx":
            write_operator_cases(corpus)
    command = [program, corpus, *HERE.glob(f"findings/{target}")]
    command += ["-max_len=16384", "-timeout=300", "-rss_limit_mb=2048", "-print_final_stats=1"]
    # MLIR keeps each new constant, which would make libFuzzer search for leaks after every input.
    command += ["-print_funcs=0", f"-detect_leaks={int(target != 'Onnx')}"]
    command += [f"-seed={os.environ.get('NEBULA_FUZZ_SEED', 0)}"]  # With 0, libFuzzer picks one.
    environment = os.environ | {"UBSAN_OPTIONS": "print_stacktrace=1"}
    with log.open("w") as output:
        fuzzer = subprocess.Popen(command, cwd=folder, stderr=output, env=environment)
    try:
        # libFuzzer's own limit is on the wall clock, which a busy machine would cut short.
        while fuzzer.poll() is None and cpu_seconds(fuzzer) < SECONDS:
            time.sleep(0.2)
        fuzzer.send_signal(signal.SIGUSR1)
        status = fuzzer.wait()
    finally:
        fuzzer.kill()
    text = log.read_text(errors="replace")
    assert status == 0, text[-6000:]
    runs = int(re.findall(r"number_of_executed_units: (\d+)", text)[-1])
    edges = re.findall(r"cov: (\d+)", text)[-1]
    print(f"{target}: {runs} inputs in {SECONDS:.0f} s reached {edges} edges")
