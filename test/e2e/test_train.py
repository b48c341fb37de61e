"""What `nebula train` leaves and shows, and how it stops, fails and resumes."""

import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import mlp
from harness import TIMEOUT_SECONDS, losses, nebula, read_lines, settings, tool, wait_until

# The link's delay makes steps slow enough to interrupt.
ENDLESS = settings({"train.steps": 10**6, "train.lr_schedule": "constant", "link.0.rtt": "4ms"})


@contextmanager
def training(job, out, *arguments, until_step=3):
    """Yields a `nebula train` that is under way, and its clouds' process ids by name."""
    command = [tool("nebula"), "train", job, "--out", out, *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_until(lambda: process.poll() is not None or len(losses(out)) >= until_step)
            assert process.poll() is None, process.stderr.read()
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            bundles = [Path(f"/proc/{pid}/cmdline").read_text().split("\0")[1] for pid in children]
            names = [Path(bundle).name for bundle in bundles]
            yield process, dict(zip(names, map(int, children), strict=True))
        finally:
            process.kill()


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_plan(mlp_job, tmp_path):
    before = contents(tmp_path)
    assert "rented" in nebula("plan", mlp_job).stdout
    assert json.loads(nebula("plan", mlp_job, "--json", "--set=train.steps=7").stdout)["steps"] == 7
    assert contents(tmp_path) == before


def test_outputs(mlp_job, tmp_path):
    out = tmp_path / "out"
    link = {"link.0.bandwidth": "100Mbit/s", "link.0.rtt": "2ms", "train.eval_every": 15}
    result = nebula("train", mlp_job, "--out", out, *settings(link))
    assert "slowed to 100 Mbit/s each way and a round trip of 2 ms" in result.stderr
    assert "step 40/40" in result.stderr
    assert "\x1b" not in result.stderr

    steps = read_lines(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 41))
    assert steps[0]["learning_rate"] == pytest.approx(0.02)
    assert all(step["seconds"] > 0.002 and step["wire_bytes"] > 4 * 16 * 16 for step in steps)
    assert [line["step"] for line in read_lines(out / "eval.jsonl")] == [15, 30, 40]

    summary = json.loads((out / "summary.json").read_text())
    assert summary["peak_memory_bytes"].keys() == {"home", "rented"}
    assert summary["predicted_seconds_per_step"] > 0
    scores = mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")
    assert scores["accuracy"] > 0.8
    assert {name: summary["eval"][name] for name in scores} == pytest.approx(scores, rel=1e-4)

    before = contents(out)
    again = nebula("train", mlp_job, "--out", out, *settings(link))
    assert "already holds all 40 steps" in again.stderr
    assert contents(out) == before


@pytest.mark.parametrize("no_color", ["", "1"])
def test_progress_bar_on_a_terminal(mlp_job, tmp_path, no_color):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100", "NO_COLOR": no_color}
    command = [tool("nebula"), "train", mlp_job, "--out", tmp_path / "out"]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux reports a closed terminal as an error.
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(part in screen.decode() for part in ("step 40/40", "━", "loss ", "B/step"))
    assert (b"\x1b[38;" in screen) != bool(no_color)


def test_ctrl_c_saves_and_the_run_resumes_bit_for_bit(mlp_job, tmp_path):
    out, whole = tmp_path / "out", tmp_path / "whole"
    with training(mlp_job, out, *ENDLESS) as (process, clouds):
        assert "is using" in nebula("train", mlp_job, "--out", out, *ENDLESS, status=2).stderr
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(TIMEOUT_SECONDS) == 75
        done = len(losses(out))
        assert f"Stopped with step {done} of" in process.stderr.read()
    assert not any(map(is_running, clouds.values()))

    shorter = [*ENDLESS, f"--set=train.steps={done + 5}"]
    assert f"after step {done}" in nebula("train", mlp_job, "--out", out, *shorter).stderr
    nebula("train", mlp_job, "--out", whole, *shorter)
    assert losses(out) == losses(whole)
    assert (out / "model/model.onnx").read_bytes() == (whole / "model/model.onnx").read_bytes()


def test_a_dead_cloud_is_named_and_the_run_resumes(mlp_job, tmp_path):
    out = tmp_path / "out"
    with training(mlp_job, out, *ENDLESS, until_step=25) as (process, clouds):
        os.kill(clouds["rented"], signal.SIGKILL)
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert 'cloud "rented" died' in process.stderr.read()
    assert not is_running(clouds["home"])

    earlier = losses(out)
    steps = len(earlier) + 5
    nebula("train", mlp_job, "--out", out, *ENDLESS, f"--set=train.steps={steps}")
    assert [step["step"] for step in read_lines(out / "metrics.jsonl")] == list(range(1, steps + 1))
    assert losses(out)[: len(earlier)] == earlier


def test_stopping_one_cloud_stops_all(mlp_job, tmp_path):
    with training(mlp_job, tmp_path / "out", *ENDLESS) as (process, clouds):
        os.kill(clouds["rented"], signal.SIGTERM)
        assert process.wait(TIMEOUT_SECONDS) == 75
        assert 'Cloud "rented" was told to stop' in process.stderr.read()
    assert not is_running(clouds["home"])


def test_clouds_end_when_nebula_is_killed(mlp_job, tmp_path):
    with training(mlp_job, tmp_path / "out", *ENDLESS) as (process, clouds):
        assert clouds.keys() == {"home", "rented"}
        process.kill()
    wait_until(lambda: not any(map(is_running, clouds.values())))


def test_a_run_goes_on_in_one_cloud(mlp_job, tmp_path):
    out, alone = tmp_path / "out", tmp_path / "alone.toml"
    nebula("train", mlp_job, "--out", out)
    alone.write_text(mlp_job.read_text().partition("[[cloud]]")[0])
    command = ["compile", alone, "--set=train.steps=45", "--out", tmp_path / "bundles"]
    assert "go on from step 40" in nebula(*command, "--from", out).stderr
    subprocess.run([tool("neb-run"), "bundles/local", "--out", "run"], cwd=tmp_path, check=True)
    later = read_lines(tmp_path / "run/metrics.jsonl")
    assert [step["step"] for step in later] == [41, 42, 43, 44, 45]
    assert later[0]["loss"] < losses(out)[0] / 2


def test_a_loss_that_is_not_finite_names_its_step(mlp_job, tmp_path):
    diverging = settings({"train.learning_rate": 1e38, "train.weight_decay": 10})
    result = nebula("train", mlp_job, "--out", tmp_path / "out", *diverging, status=1)
    assert "step 2" in result.stderr.rpartition("error:")[2]
    # Nothing was saved, so the mended job may have the folder.
    nebula("train", mlp_job, "--out", tmp_path / "out", "--set=train.seed=1")


def test_another_jobs_folder_is_never_overwritten(mlp_job, tmp_path):
    out = tmp_path / "out"
    nebula("train", mlp_job, "--out", out)
    before = contents(out)
    for key, value in (("train.seed", 1), ("train.learning_rate", 0.5), ("train.steps", 20)):
        result = nebula("train", mlp_job, "--out", out, f"--set={key}={value}", status=2)
        assert f"{key} was" in result.stderr
    (tmp_path / "train.safetensors").write_bytes((tmp_path / "eval.safetensors").read_bytes())
    assert "the data has changed" in nebula("train", mlp_job, "--out", out, status=2).stderr
    assert contents(out) == before


def test_a_strangers_files_are_never_overwritten(mlp_job, tmp_path):
    (tmp_path / "out/model").mkdir(parents=True)
    assert "holds model" in nebula("train", mlp_job, "--out", tmp_path / "out", status=2).stderr
    assert "cannot make" in nebula("train", mlp_job, "--out", mlp_job, status=2).stderr
