"""The real cuDNN compiles the attention of published decoders, for cards that are only described.

That shows that it takes our graphs, with plans that repeat their bits within our workspace. It
shows nothing of their numbers.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

import gpu_workloads as workloads
from gpu_estimate import read_program
from harness import nebula, tool

BUILD = tool("neb-run").parents[1]
# Multiprocessors and a block's most shared memory, of the A100, the RTX 4090 and the H100.
CARDS = {"sm_80": (108, 166912), "sm_89": (128, 101376), "sm_90": (132, 232448)}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"]}
# Each has its rows, tokens and padding. The longer ones take their heads in groups.
SHAPES = {
    "qwen2": (workloads.QWEN_7B, 1, 2048, 9),
    "llama-1b": (workloads.LLAMA_1B, 4, 200, 0),
    "llama-8b": (workloads.LLAMA_8B, 1, 8192, 9),
    "qwen3": (workloads.QWEN3_4B, 2, 2043, 9),
    "gemma2-27b": ({**workloads.GEMMA2_27B, **SLIDING}, 1, 8192, 9),
    "gemma2-9b": ({**workloads.GEMMA2_9B, **SLIDING}, 1, 8192, 0),
    "gemma3": ({**workloads.GEMMA3_1B, **SLIDING}, 1, 2048, 9),
}

pytestmark = pytest.mark.skipif(
    not Path("/usr/local/cuda/lib64/libcudnn.so.9").exists(), reason="cuDNN is not installed"
)


def describe(arch):
    multiprocessors, shared_bytes = CARDS[arch]
    return {
        "deviceName": arch,
        "deviceVer": 10 * int(arch[3:]),
        "driverVer": 13000,
        "multiProcessorCount": multiprocessors,
        "maxSharedMemoryPerBlockOptin": shared_bytes,
        "maxSharedMemoryPerBlock": 48 << 10,
        "reservedSharedMemoryPerBlock": 1 << 10,
        "warpSize": 32,
        "maxRegistersPerSM": 1 << 16,
        "regsPerBlock": 1 << 16,
        "maxCtasPerSM": 24,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 1536,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "totalGlobalMem": 24 << 30,
        "l2CacheSize": 40 << 20,
        "smClockRateKHz": 1_900_000,
        "memClockRateKHz": 2_600_000,
        "supportCoopLaunch": 1,
        **dict.fromkeys(("pciDeviceId", "isTccDriver", "cudaDeviceId"), 0),
    }


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.soak] * (name != "qwen2")) for name in SHAPES]
)
def test_it_compiles_every_graph(name, tmp_path):
    config, rows, tokens, padding = SHAPES[name]
    job = workloads.write_job(tmp_path, workloads.with_layers(config, 2), rows, tokens, padding)
    for arch in CARDS:
        out = tmp_path / arch
        nebula("compile", job, f"--set=cloud.home.arch={arch}", "--fetch-weights", "--out", out)
        (cloud,) = json.loads((out / "plan.json").read_text())["clouds"]
        forms = read_program(out / "home").attention_forms
        if config.get("head_dim", 0) > 128 and arch != "sm_90":
            lack = f"cuDNN has no gradient for heads of width 256 on {arch}"
            assert cloud["attention"] == [f"Nebula's slower kernel, as {lack}", "cuDNN's kernel"]
        else:
            assert cloud["attention"] == ["cuDNN's kernel"]
            assert {form.is_gradient for form in forms} == {False, True}
        assert max(form.workspace_bytes for form in forms) < 300 << 20

        # As where the libraries come from PyTorch's wheels, the loader's cache knows none of them.
        loader = ["/lib64/ld-linux-x86-64.so.2", "--inhibit-cache"]
        command = [*loader, BUILD / "test/bin/neb-offer-to-cudnn", json.dumps(describe(arch))]
        environment = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "test/cuda-loader")}
        said = subprocess.check_output(
            [*command, out / "home/program/program.pb"], env=environment, text=True
        )
        assert [line.partition(": ")[2] for line in said.splitlines()] == ["compiled"] * len(forms)
