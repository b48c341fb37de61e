"""A run that overfits stops early, and its model is that of the best step."""

import json
import shutil
import signal
import subprocess

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import mlp
from harness import nebula, read_lines, settings, tool, wait_until

KEEP_BEST = {
    "train.steps": 4000,
    "train.lr_schedule": "constant",
    "train.learning_rate": 0.01,
    "train.eval_every": 3,
    "train.checkpoint_every": 7,
    "train.mirror_every": 7,
    "train.keep_best": "loss",
    "train.patience": 12,
    "cloud.rented.mirror_to": "home",
}


@pytest.fixture
def job(mlp_job):
    """Few rows, of which a third are mislabelled."""
    rows = {name: it[:48] for name, it in load_file(mlp_job.with_name("train.safetensors")).items()}
    rows["labels"][::3] = (rows["labels"][::3] + 1) % mlp.CLASSES
    save_file(rows, mlp_job.with_name("train.safetensors"))
    return [mlp_job, *settings(KEEP_BEST)]


def loss_of(model, job):
    rows = load_file(job[0].with_name("eval.safetensors"))
    (logits,) = onnxruntime.InferenceSession(model / "model.onnx").run(None, {"x": rows["x"]})
    chosen = np.take_along_axis(logits, rows["labels"][:, None], 1)[:, 0]
    return float(np.mean(np.log(np.exp(logits).sum(1)) - chosen))


def check(out, job, patience=12):
    evaluations = read_lines(out / "eval.jsonl")
    best = min(evaluations[1:], key=lambda it: it["loss"])
    summary = json.loads((out / "summary.json").read_text())
    assert evaluations[0]["step"] == 0
    assert summary["steps"] == evaluations[-1]["step"] == best["step"] + 3 * patience
    assert summary["eval"] == best
    assert loss_of(out / "model", job) == pytest.approx(best["loss"], rel=1e-5)
    return best


def test_it_stops_and_exports_the_best_step_also_from_a_mirror(job, tmp_path):
    out = tmp_path / "out"
    nebula("train", *job, "--out", out)
    best = check(out, job)
    assert "already holds" in nebula("train", *job, "--out", out).stderr

    shutil.rmtree(out / "clouds/rented")
    nebula("export", *job, out / "clouds/home", "--out", tmp_path / "again")
    assert loss_of(tmp_path / "again/model", job) == pytest.approx(best["loss"], rel=1e-5)

    # The cloud gets the best weights back too, and more patience lets the run go on.
    nebula("train", *job, "--set=train.patience=15", "--out", out)
    assert check(out, job, patience=15) == best


def test_another_score_does_not_cost_the_best_weights(job, tmp_path):
    out = tmp_path / "out"
    nebula("train", *job, "--out", out)
    best, other = check(out, job), ["--set=train.keep_best=accuracy", "--set=train.patience=20"]
    refusal = nebula("train", *job, *other, "--out", out, status=2).stderr
    assert f"has kept step {best['step']} for its loss" in refusal
    nebula("train", *job, "--out", out)
    assert check(out, job) == best


def test_a_finished_run_claims_no_best_step_that_it_did_not_keep(job, tmp_path):
    short = [*job, "--set=train.steps=9", "--set=train.patience=0", "--out", tmp_path / "out"]
    nebula("train", *short, "--set=train.keep_best=")
    assert "has the best" not in nebula("train", *short).stderr


def test_a_kill_changes_nothing(job, tmp_path):
    nebula("train", *job, "--out", tmp_path / "whole")
    best, out = check(tmp_path / "whole", job), tmp_path / "out"
    slow = [*job, "--set=link.0.rtt=10ms"]
    for step in (best["step"] - 1, best["step"] + 10):
        with subprocess.Popen([tool("nebula"), "train", *slow, "--out", out]) as process:
            wait_until(lambda step=step: len(read_lines(out / "clouds/home/metrics.jsonl")) >= step)
            process.send_signal(signal.SIGKILL)
    nebula("train", *slow, "--out", out)
    assert check(out, job) == pytest.approx(best)


def test_the_best_step_moves_to_other_clouds(job, tmp_path):
    nebula("train", *job, "--out", tmp_path / "first")
    best, out = check(tmp_path / "first", job), tmp_path / "moved"
    alone = ["--set=cloud.rented=", "--set=train.patience=14"]
    nebula("train", *job, *alone, "--from", tmp_path / "first", "--out", out)
    assert json.loads((out / "summary.json").read_text())["steps"] == best["step"] + 3 * 14
    assert loss_of(out / "model", job) == pytest.approx(best["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("train.keep_best=bleu", "one of loss, accuracy, f1"),
        ("train.keep_best=f1", 'try "macro_f1"'),
        ("train.keep_best=", "name that score"),
        ("train.eval_every=0", "set train.eval_every"),
        ("data.eval=", "needs rows to score on"),
    ],
)
def test_what_cannot_work_is_refused(job, change, cause):
    assert cause in nebula("plan", *job, f"--set={change}", status=2).stderr
