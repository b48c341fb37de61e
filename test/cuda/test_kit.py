"""The kit for a GPU machine, whole, on the test double and with small shapes."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import gpu_workloads as workloads


@pytest.mark.soak
def test_it_runs_from_anywhere(double, tmp_path, monkeypatch):
    script = Path(__file__).parents[2] / "tools/devkit/kit.py"
    spec = importlib.util.spec_from_file_location("kit", script)
    kit = sys.modules["kit"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kit)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": 99}
    small = kit.Job({**kit.TRUE_SIZES.small.config, **sizes}, 2, 16)
    one_layer = replace(small, config=workloads.with_layers(small.config, 1))
    huge = replace(one_layer, config={**one_layer.config, "vocab_size": 1024})
    timed = {"tiny": one_layer, "tiny in int4": one_layer.given(kit.INT4)}
    kit.pack(tmp_path / "kit.tar.xz", ["sm_90"], kit.Sizes(small, 4, huge, timed, one_layer))
    (tmp_path / "some where").mkdir()
    subprocess.run(["tar", "xf", "../kit.tar.xz"], cwd=tmp_path / "some where", check=True)

    monkeypatch.setenv("NEBULA_DOUBLE_CARDS", "2")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = [sys.executable, tmp_path / "some where/nebula-kit/run.py", "--torch-device=cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = {
        name: result
        for part in ("correctness", "speed", "variants")
        for name, result in json.loads((tmp_path / f"kit-results/{part}.json").read_text()).items()
    }
    others = {name for name, result in results.items() if result["outcome"] != "passed"}
    assert others == {"memcheck", "racecheck", "synccheck"}
    assert results["llama bf16 against PyTorch"]["found"]["tensors"] == 21
    assert results["tiny, PEFT compiled"]["found"]["ms_a_step"] > 0
    assert results["tiny, Nebula"]["found"]["attention"] == "cuDNN"
    kernels = results["share=8"]["found"]["microseconds_a_step"]
    assert any(name.startswith("attention_grad") for name in kernels)

    monkeypatch.setenv("NEBULA_DOUBLE_DNN_ERRS", "1")
    subprocess.run([*command, "--only", "variants"], cwd=tmp_path, capture_output=True)
    results = json.loads((tmp_path / "kit-results/variants.json").read_text())
    assert [name for name in results if results[name]["outcome"] != "passed"] == ["cuDNN"]
    assert results["usual"]["found"]["attention"] == "own"
