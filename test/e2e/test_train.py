"""What `nebula train` leaves and shows, and how it stops, fails and resumes."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import mlp
from harness import TIMEOUT_SECONDS, losses, nebula, read_lines, settings, tool, wait_until

# The link's delay makes steps slow enough to interrupt.
ENDLESS = settings({"train.steps": 10**6, "train.lr_schedule": "constant", "link.0.rtt": "4ms"})
NEVER_SAVING = settings({"train.checkpoint_every": 10**6})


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
    assert [line["step"] for line in read_lines(out / "eval.jsonl")] == [0, 15, 30, 40]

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


@pytest.mark.parametrize("way", ["the terminal closes", "Ctrl-C under tee"])
def test_a_stop_saves_though_no_message_gets_out(mlp_job, tmp_path, way):
    out = tmp_path / "out"
    command = [tool("nebula"), "train", mlp_job, "--out", out, *ENDLESS, *NEVER_SAVING]
    ours, theirs = pty.openpty() if way == "the terminal closes" else os.pipe()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        wait_until(lambda: process.poll() is not None or len(losses(out)) >= 3)
        os.close(ours)
        # The kernel and the shell each send a hangup, and a launcher may repeat a Ctrl-C.
        for _ in range(2):
            process.send_signal(signal.SIGHUP if way == "the terminal closes" else signal.SIGINT)
            time.sleep(0.005)
    assert process.returncode == 75
    assert len(list(out.glob(f"clouds/*/checkpoints/step-{len(losses(out))}"))) == 2


def test_training_finishes_when_its_messages_cannot_be_written(mlp_job, tmp_path):
    with Path("/dev/full").open("w") as full:
        command = [tool("nebula"), "train", mlp_job, "--out", tmp_path / "out"]
        subprocess.run(command, stdout=full, stderr=full, check=True, timeout=TIMEOUT_SECONDS)
    assert (tmp_path / "out/model/model.onnx").exists()


def test_a_full_disk_is_waited_for(mlp_job, tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*own_mounts, "true"]).returncode != 0:
        pytest.skip("needs a mount namespace")
    (tmp_path / "disk").mkdir()
    # The shell stays, and with it the disk.
    script = 'mount -t tmpfs -o size=4m tmpfs disk && "$@"; echo "exit $?" >&2; read _'
    values = settings({"train.steps": 150, "link.0.rtt": "4ms"})
    command = [tool("nebula"), "train", mlp_job, "--out=disk/out", *values, *NEVER_SAVING]
    with subprocess.Popen(
        [*own_mounts, "sh", "-c", script, "sh", *command],
        cwd=tmp_path,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as shell:
        disk = Path(f"/proc/{shell.pid}/cwd/disk")
        wait_until(lambda: losses(disk / "out"))
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(5 << 20))
        assert "No space" in next(x for x in shell.stderr if "No space" in x or "exit" in x)
        (disk / "filler").unlink()
        assert next(line for line in shell.stderr if line.startswith("exit")) == "exit 0\n"
        assert [step["step"] for step in read_lines(disk / "out/metrics.jsonl")] == [*range(1, 151)]
        assert (disk / "out/model/model.onnx").exists()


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
    values = settings({"train.steps": 45, "data.trust": ""})
    command = ["compile", alone, *values, "--out", tmp_path / "bundles"]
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
