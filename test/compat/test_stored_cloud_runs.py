"""Runs of each kind that a release left half done on two clouds go on, with their history whole."""

import json
import platform
import subprocess
from pathlib import Path

import onnx
import pytest
from safetensors.numpy import load_file

from harness import TIMEOUT_SECONDS, nebula, read_lines, tool
from stored_cloud_runs import CLOUDS, HISTORY, JOBS, KILLED, running_bundles, write_key
from stored_runs import HERE, STEPS, STOPPED_AT, unpack

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundles are x86-64")


@pytest.fixture(params=sorted(HERE.glob("clouds-*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def results(file):
    """What does not depend on the machine, of each step or evaluation."""
    return [
        {key: value for key, value in line.items() if key.startswith(("step", "loss", "accuracy"))}
        for line in read_lines(file)
    ]


def assert_same_history(found, whole):
    assert [line["step"] for line in results(found / "metrics.jsonl")] == [*range(1, STEPS + 1)]
    for name in HISTORY:
        assert results(found / name) == [pytest.approx(r, abs=1e-5) for r in results(whole / name)]


def first_steps(run):
    """With their times, which tell a step that was kept from one that was made again."""
    lines = read_lines(run / "metrics.jsonl")[:STOPPED_AT]
    assert len(lines) == STOPPED_AT
    return lines


@pytest.mark.parametrize("job", JOBS)
def test_stored_bundles_go_on(job, stored):
    folder = stored / job
    before = {cloud: first_steps(folder / "runs" / cloud) for cloud in CLOUDS}
    for cloud in CLOUDS:
        write_key(cloud, folder / "bundles" / cloud / "key.pem")
    with running_bundles(folder) as processes:
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]
    for cloud in CLOUDS:
        assert first_steps(folder / "runs" / cloud) == before[cloud]
        assert_same_history(folder / "runs" / cloud, folder / "whole/clouds" / cloud)


# test_stored_runs.py takes a pipeline and a LoRA run this way too.
@pytest.mark.parametrize(
    "job",
    [
        "models",
        "data",
        "outer",
        *(pytest.param(job, marks=pytest.mark.soak) for job in ("pipeline", "lora")),
    ],
)
def test_a_stored_job_goes_on_under_another_plan(job, stored):
    folder, out = stored / job, stored / job / "trained"
    # Today's compiler may happen to make the stored plan, and then nothing would be carried over.
    for file in [*out.rglob("run.json"), *out.rglob("state.json")]:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"plan_hash": "0" * 64}))
    before = {cloud: first_steps(out / "clouds" / cloud) for cloud in CLOUDS}
    result = nebula("train", "job.toml", "--out=trained", cwd=folder)
    assert f"Resuming after step {STOPPED_AT}" in result.stderr
    assert_same_history(out, folder / "whole")
    for cloud in CLOUDS:
        assert first_steps(out / "clouds" / cloud) == before[cloud]
        assert_same_history(out / "clouds" / cloud, folder / "whole/clouds" / cloud)
    assert json.loads((out / "summary.json").read_text())["steps"] == STEPS


@pytest.mark.parametrize("runs", ["runs", "trained/clouds"])
def test_the_killed_run_needs_its_outer_state(runs, stored):
    checkpoint = stored / KILLED / runs / f"home/checkpoints/step-{STOPPED_AT}"
    state = load_file(checkpoint / "optimizer.safetensors")
    weight = load_file(checkpoint / "weights.safetensors")["layer1.weight"]
    assert (state["layer1.weight.anchor"] != weight).any()
    assert state["layer1.weight.residual"].any()


@pytest.mark.parametrize("job", JOBS)
def test_stored_stages_become_onnx(job, stored):
    for cloud in CLOUDS:
        command = [tool("neb-translate"), f"bundles/{cloud}/stages.mlir", "--to-onnx", cloud]
        files = subprocess.check_output(command, cwd=stored / job, text=True).splitlines()
        assert any(Path(file).name.startswith("update") for file in files)
        for file in files:
            onnx.checker.check_model(stored / job / file, full_check=True)


def test_a_stored_run_has_a_report(stored):
    nebula("report", "pipeline/trained", "--out=report.html", cwd=stored)
    page = (stored / "report.html").read_text()
    assert "cpu, 1 thread" in page
    assert "Memory in rented" in page
