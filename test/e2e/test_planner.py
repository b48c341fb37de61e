"""What the planner chooses changes speed and memory, and never the result."""

import json
import re
import shutil
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from harness import checkpoint, losses, nebula, settings

LLAMA = Path(__file__).parents[2] / "examples/llama-70b"
LLAMA_LORA = LLAMA.with_name("llama-7b-lora")


def plan_of(job, values=None):
    return json.loads(nebula("plan", job, *settings(values or {}), "--json").stdout)


def test_every_schedule_gives_the_same_weights(mlp_job, tmp_path):
    def train(name, values):
        fixed = {"train.steps": 3, "train.micro_batches": 4, "partition.cuts": "layer2"}
        nebula("train", mlp_job, *settings(fixed | values), "--out", tmp_path / name)
        return checkpoint(tmp_path / name, 3, "weights")

    expected = train("auto", {})
    assert len(expected) == 8
    others = {kind: {"plan.schedule": kind} for kind in ["blocking", "gpipe", "1f1b"]}
    for name, values in (others | {"recomputing": {"plan.recompute": "true"}}).items():
        for weight, value in train(name, values).items():
            np.testing.assert_allclose(value, expected[weight], rtol=1e-5, atol=1e-7, err_msg=name)


def test_the_plan_shows_what_it_turned_down(mlp_job):
    slow = {"link.0.bandwidth": "1Mbit/s", "link.0.rtt": "50ms", "link.0.forward": "auto"}
    plan = plan_of(mlp_job, slow)
    changes = {other["changes"] for other in plan["alternatives"]}
    assert changes >= {"micro_batches", "codecs", "schedule", "fewer clouds"}
    assert "Fewer clouds would be faster" in plan["summary"]


def test_measurements_fill_in_what_the_job_leaves_out(mlp_job, tmp_path):
    file = tmp_path / "measured.json"
    measured = {
        "version": 1,
        "clouds": {"home": {"speed": 3}, "rented": {"speed": 0.5}, "gone": {"speed": 1}},
        "links": [{"between": ["rented", "home"], "bandwidth": 2e6, "rtt": 0.08}],
    }
    file.write_text(json.dumps(measured))
    plan = plan_of(mlp_job, {"plan.measured": file, "cloud.home.speed": 2, "link.0.rtt": "10ms"})
    assert [cloud["speed"] for cloud in plan["clouds"]] == [2, 0.5]
    assert (plan["links"][0]["bandwidth"], plan["links"][0]["rtt"]) == (2e6, 0.01)

    measured["clouds"]["home"]["speed"] = "fast"
    file.write_text(json.dumps(measured))
    error = nebula("plan", mlp_job, f"--set=plan.measured={file}", status=2).stderr
    assert f"{file}: the speed of cloud.0 must be a number above 0" in error


def test_a_folder_keeps_the_speeds_that_its_plan_was_made_with(mlp_job, tmp_path, monkeypatch):
    def speed_after_compiling(out):
        nebula("compile", mlp_job, "--out", out)
        return json.loads((out / "plan.json").read_text())["clouds"][0]["speed"]

    monkeypatch.setenv("NEBULA_CACHE_DIR", str(tmp_path / "cache"))
    first = speed_after_compiling(tmp_path / "out")
    (kept,) = (tmp_path / "cache/speeds").iterdir()
    kept.write_text("77\n")
    shutil.rmtree(tmp_path / "out/rented")
    assert speed_after_compiling(tmp_path / "out") == first
    assert speed_after_compiling(tmp_path / "other") == 77


def test_a_run_goes_on_where_the_machine_has_another_speed(mlp_job, tmp_path, monkeypatch):
    def train(steps):
        nebula(
            "train", mlp_job, *settings(slow | {"train.steps": steps}), "--out", tmp_path / "out"
        )

    slow = {"link.0.bandwidth": "100Mbit/s", "link.0.forward": "auto", "link.0.backward": "auto"}
    monkeypatch.setenv("NEBULA_CACHE_DIR", str(tmp_path / "cache"))
    train(2)
    (kept,) = (tmp_path / "cache/speeds").iterdir()
    kept.write_text("0.001\n")
    train(3)
    assert len(losses(tmp_path / "out")) == 3


def test_a_later_phase_may_be_left_to_the_compiler(mlp_job):
    phases = '[{from_step = 5, forward = "auto"}]'
    (link,) = plan_of(
        mlp_job, {"link.0.bandwidth": "1Mbit/s", "link.0.forward": "none", "link.0.phases": phases}
    )["links"]
    assert link["phases"] == [{"from_step": 5, "forward": "int8", "backward": link["backward"]}]


@pytest.mark.parametrize("layers", [1, pytest.param(80, marks=pytest.mark.soak)])
def test_a_model_is_planned_without_its_weights(layers, tmp_path):
    """One such layer is 3 GB."""
    shutil.copytree(LLAMA, tmp_path, dirs_exist_ok=True)
    config = json.loads((LLAMA / "model/config.json").read_text()) | {"num_hidden_layers": layers}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    job = tmp_path / "job.toml"
    if layers == 1:
        clouds = '[[cloud]]\nname = "home"\ndevices = 2\nmemory = "80GB"\n'
        alone = re.sub(r"trust = .*", "", job.read_text().partition("[[cloud]]")[0])
        job.write_text(alone + clouds)

    plan = plan_of(job, {"model.init": "pretrained"})
    block = 2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672 + 2 * 8192
    values = sum(cloud["trained"]["values"] for cloud in plan["clouds"])
    assert values == layers * block + 2 * 32000 * 8192 + 8192
    assert all(10e9 < cloud["memory_bytes"] <= 80e9 for cloud in plan["clouds"])

    error = nebula(
        "plan", job, "--set=cloud.home.memory=1GB", "--set=model.init=pretrained", status=2
    )
    assert "more than its memory" in error.stderr


@pytest.mark.soak
def test_seven_billion_parameters_with_lora_fit_twelve_devices():
    job = LLAMA_LORA / "job.toml"
    plan = plan_of(job)
    clouds = plan["clouds"]
    width, inner = 4096, 11008
    block = 4 * width * width + 3 * width * inner + 2 * width
    frozen = sum(cloud["frozen"]["values"] for cloud in clouds)
    assert frozen == 32 * block + 2 * 32000 * width + width
    adapters = 16 * (4 * 2 * width + 3 * (width + inner))
    assert sum(cloud["trained"]["values"] for cloud in clouds) == 32 * adapters

    assert [len(cloud["devices"]) for cloud in clouds] == [4, 8]
    for cloud in clouds:
        memory = [device["memory_bytes"] for device in cloud["devices"]]
        assert max(memory) <= 22e9 and sum(memory) > 2 * cloud["frozen"]["values"]
    # Every device has a segment, and the slow link is crossed once each way.
    route = [segment["cloud"] for segment in plan["route"]]
    assert len(set(route)) == 12
    assert [name for name, _ in groupby(device.partition(".")[0] for device in route)] == [
        "home",
        "rented",
        "home",
    ]

    small = settings({"cloud.home.memory": "2GB", "cloud.rented.memory": "2GB"})
    assert "more than its memory" in nebula("plan", job, *small, status=2).stderr
