"""From a model and a data file to a trained model, in two commands."""

import csv
import json
import os
import pty
import subprocess

import pytest

from harness import losses, nebula, tool


def test_an_onnx_file_and_tensors_train(mlp_job):
    folder = mlp_job.parent
    nebula("init", "model.onnx", "train.safetensors", "--out", "first.toml", cwd=folder)
    nebula("train", "first.toml", "--out", "run", cwd=folder)
    steps = losses(folder / "run")
    assert sum(steps[-25:]) < sum(steps[:25])
    assert json.loads((folder / "run/summary.json").read_text())["eval"]["accuracy"] > 0

    # The two clouds that the job holds as comments are a job too.
    head, found, clouds = (folder / "first.toml").read_text().partition("# [[cloud]]")
    lines = [line.removeprefix("# ") for line in (found + clouds).splitlines()]
    (folder / "two.toml").write_text(head + "\n".join(lines))
    plan = json.loads(nebula("plan", "two.toml", "--json", cwd=folder).stdout)
    assert [cloud["name"] for cloud in plan["clouds"]] == ["home", "rented"]


def test_a_job_is_not_overwritten(mlp_job):
    before = mlp_job.read_text()
    result = nebula("init", "model.onnx", "train.safetensors", cwd=mlp_job.parent, status=2)
    assert "--force" in result.stderr
    assert mlp_job.read_text() == before


@pytest.mark.parametrize(
    ("variables", "has_color"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_is_for_terminals_that_want_it(variables, has_color, tmp_path):
    environment = {k: v for k, v in os.environ.items() if "COLOR" not in k} | {"TERM": "xterm"}
    command = [tool("nebula"), "report", tmp_path / "absent"]
    screen, terminal = pty.openpty()
    subprocess.run(command, stderr=terminal, env=environment | variables, check=False)
    shown = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"no such folder" in shown
    assert (b"31m" in shown) == has_color
    if has_color:
        assert "\x1b" not in nebula(*command[1:], env=environment, status=2).stderr


@pytest.mark.soak
def test_a_hub_model_and_a_csv_file_train(data_dir, tmp_path):
    rows = [line.split("\t") for line in (data_dir / "sst2/dev.tsv").read_text().splitlines()[1:]]
    with (tmp_path / "reviews.csv").open("w", newline="") as file:
        moods = [(text, ["bad", "good"][int(label)]) for text, label in rows]
        csv.writer(file).writerows([("What they wrote", "Mood"), *moods])
    nebula("init", "sentence-transformers/all-MiniLM-L6-v2", "reviews.csv", cwd=tmp_path)
    nebula("train", "job.toml", "--out", "run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/summary.json").read_text())["eval"]["accuracy"] > 0.65
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert config["id2label"] == {"0": "bad", "1": "good"}
