"""`nebula run`, `status` and `stop`, on machines that are SSH servers on loopback."""

import json
import os
import shutil
import signal
import subprocess

import pytest

import mlp
import ssh_hosts
from harness import losses, nebula, read_lines, wait_until, write_job
from remote_runs import AWKWARD, SLOW, STEPS, assert_same_run, states, status, write


def test_two_ssh_lines_give_the_model_and_names_stay_text(mlp_job, hosts, tmp_path):
    far = [hosts.add(name) for name in ("office", "gpu")]
    (far[1].home / ".bashrc").write_text("echo Welcome; printf 'no line break'\n")
    hosts.describe("behind", "HostName 127.0.0.1", f"Port {far[1].cable.port}", "ProxyJump office")
    (here := tmp_path / AWKWARD).mkdir()
    job = write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors", "eval": "eval.safetensors"},
        train={"steps": 40, "batch_size": 16, "learning_rate": 0.02},
        cloud=[
            {"name": "home", "ssh": "office", "folder": f'-{AWKWARD}\n"`touch x`:$HOME'},
            {"name": "rented", "ssh": "behind", "folder": f"~/{AWKWARD}"},
        ],
        link=[{"between": ["home", "rented"]}],
    )
    out, config = here / AWKWARD, shutil.copy(hosts.config, here)
    said = hosts.run(job, out, config=config)

    assert said.endswith("The machines can be released: office, behind.\n")
    summary = json.loads((out / "summary.json").read_text())
    scores = mlp.score(out / "model/model.onnx", tmp_path / "eval.safetensors")
    assert summary["eval"]["loss"] == pytest.approx(scores["loss"], rel=1e-4)
    assert len(losses(out)) == 40
    assert losses(out)[-1] < 0.7 * losses(out)[0]
    plan = json.loads((out / "bundles/plan.json").read_text())
    assert all(cloud["memory"] and cloud["speed"] for cloud in plan["job"]["cloud"])
    assert all(cloud["target"] not in ("native", "portable") for cloud in plan["job"]["cloud"])
    assert plan["links"][0]["bandwidth"] > 1e6

    assert not [*tmp_path.rglob("x"), *hosts.folder.rglob("x")]
    assert [it.name for it in (far[1].home / AWKWARD).iterdir()] == ["workers"]
    assert not [*out.rglob("*.pem"), *far[0].home.rglob("*.safetensors")]
    assert not any(host.workers() for host in far)

    for host in far:
        host.lose()
    assert "already holds all 40 steps" in hosts.run(job, out, config=config)
    assert (status(out)["state"], status(out)["mirror"]["step"]) == ("finished", 40)
    nebula("report", out, "--out", tmp_path / "report.html")
    assert "holds a run of `nebula run`" in nebula("train", job, "--out", out, status=2).stderr


def kill_the_worker(hosts, command):
    (worker,) = hosts["gpu"].workers()
    os.kill(worker, signal.SIGKILL)
    command.wait_until(lambda: 'cloud "rented" died: Killed' in command.said)
    return command


def kill_the_command(hosts, command):
    workers = hosts["gpu"].workers()
    command.kill()
    command.wait()
    # The login outlives it, and so does the link that it carries.
    reached = status(command.out)["step"]
    wait_until(lambda: status(command.out)["step"] > reached)
    assert not status(command.out)["is_watched"]
    again = hosts.start(command.job, command.out)
    again.wait_until(lambda: "running this job already" in again.said)
    assert hosts["gpu"].workers() == workers
    return again


def cut_the_connection(hosts, command):
    workers = hosts["gpu"].workers()
    hosts["gpu"].cable.cut()
    command.wait_until(lambda: "Trying again meanwhile" in command.said)
    wait_until(lambda: states(command.out)["rented"] == "unreachable")
    hosts["gpu"].cable.is_cut = False
    command.wait_until(lambda: "can be reached again" in command.said)
    assert hosts["gpu"].workers() == workers
    return command


def close_the_terminal(hosts, command):
    command.send_signal(signal.SIGHUP)
    return command


def stop_and_resume(hosts, command):
    assert "The machines can be released" in nebula("stop", command.out).stderr
    command.finish(75)
    assert not hosts["gpu"].workers()
    hosts.slow(0)
    again = hosts.start(command.job, command.out)
    again.wait_until(lambda: "Cloud home trains" in again.said)
    hosts.slow(SLOW)
    return again


def restart_the_machine(hosts, command):
    ssh_hosts.kill_all_in(hosts["gpu"].home / "nebula-runs")
    hosts["gpu"].cable.cut()
    hosts["gpu"].cable.is_cut = False
    command.wait_until(lambda: 'cloud "rented" died' in command.said)
    return command


def wipe_the_disk(hosts, command):
    (worker,) = hosts["gpu"].workers()
    command.wait_until(lambda: status(command.out)["mirror"])
    resumed = command.said.count("Going on after step")
    (folder := hosts["gpu"].home / "nebula-runs").rename(folder.with_name("gone"))
    shutil.rmtree(folder.with_name("gone"), ignore_errors=True)
    command.wait_until(lambda: command.said.count("Going on after step") > resumed)
    assert worker not in hosts["gpu"].workers()
    return command


USUAL = [kill_the_worker, kill_the_command, cut_the_connection, close_the_terminal, stop_and_resume]


def soak(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("home", "faults"),
    [
        pytest.param({}, USUAL, id="all"),
        *(soak({}, [fault], name=fault.__name__) for fault in [*USUAL[:3], wipe_the_disk]),
        soak({"ssh": "office"}, [*USUAL, restart_the_machine, wipe_the_disk], name="both far"),
    ],
)
def test_faults_end_with_the_calm_runs_weights(home, faults, mlp_job, hosts, tmp_path):
    for name in ["gpu", *home.values()]:
        hosts.add(name)
    job = write(mlp_job, home, {"ssh": "gpu"}, steps=1500 if home else 400)
    hosts.run(job, tmp_path / "calm")

    command = hosts.start(job, tmp_path / "out")
    command.wait_until(lambda: "Compiling" in command.said)
    hosts.slow(SLOW)
    for fault in faults:
        command.wait_for_steps(8)
        command = fault(hosts, command)
    command.wait_for_steps(8)
    hosts.slow(0)
    command.finish()
    assert_same_run(tmp_path / "out", tmp_path / "calm")


@pytest.mark.soak
def test_a_stop_brings_all_home_and_a_new_rate_sends_little(mlp_job, hosts, tmp_path):
    gpu, out = hosts.add("gpu"), tmp_path / "out"
    job = write(mlp_job, {}, {"ssh": "gpu"}, lr_schedule="constant")
    first = hosts.start(job, out)
    first.wait_until(lambda: "Compiling" in first.said)
    hosts.slow(SLOW)
    first.wait_for_steps(15)
    first.wait_until(lambda: status(out)["mirror"])
    now = status(out)
    assert (now["state"], now["is_watched"], now["steps"]) == ("training", True, STEPS)
    assert now["seconds_left"] == pytest.approx(now["seconds_per_step"] * (STEPS - now["step"]))
    assert now["loss"] > 0
    assert now["limit"]
    assert now["mirror"]["step"] % 10 == 0

    (rented,) = gpu.home.glob("nebula-runs/run-*/rented")
    assert (rented / "key.pem").exists()
    assert not list(rented.rglob("train.safetensors"))

    # A changed job takes the run over, and the same job again only follows it.
    rate = "--set=train.learning_rate=0.002"
    second = hosts.start(job, out, rate)
    assert "has taken the run over" in first.finish(75)
    second.wait_until(lambda: "Going on after step" in second.said)
    assert "train.learning_rate was 0.01 and is 0.002" in second.said
    assert [run.name for run in gpu.home.glob("nebula-runs/run-*/rented/run-*/")] == ["run-1"]
    (sent,) = (line for line in second.said.splitlines() if line.startswith("Sending"))
    size = (out / "bundles/rented/bundle.pb").stat().st_size
    assert sent == f'Sending {size / 1000:.3g} kB to cloud "rented"'
    third = hosts.start(job, out, rate)
    third.wait_until(lambda: f"/{STEPS}  loss" in third.said)
    second.wait_for_steps(3)

    assert "The machines can be released: gpu." in nebula("stop", out).stderr
    for command in (second, third):
        assert "all state is home" in command.finish(75)
    assert not gpu.workers()
    assert not ssh_hosts.workers_in(out)
    steps = read_lines(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    rates = [step["learning_rate"] for step in steps]
    assert rates == sorted(rates, reverse=True)
    assert set(rates) == {0.01, 0.002}
    assert (status(out)["state"], status(out)["mirror"]["step"]) == ("stopped", len(steps))

    gpu.lose()
    exported = nebula("export", job, out, "--out", tmp_path / "trained")
    assert f"The model after step {len(steps)} " in exported.stderr


@pytest.mark.soak
def test_a_run_that_nothing_watches_can_be_stopped_and_moved(mlp_job, hosts, tmp_path):
    gpu, out = hosts.add("gpu"), tmp_path / "out"
    job = write(mlp_job, {}, {"ssh": "gpu"})
    nebula("train", job, "--out", tmp_path / "calm")
    command = hosts.start(job, out)
    command.wait_until(lambda: "Compiling" in command.said)
    hosts.slow(SLOW)
    command.wait_for_steps(8)
    command.kill()
    command.wait()
    gpu.cable.cut()
    assert '"rented" could not be reached' in nebula("stop", out, status=1).stderr
    gpu.cable.is_cut = False
    assert "all state is home" in nebula("stop", out).stderr
    assert not gpu.workers()

    gpu.lose()
    hosts.add("next")
    shutil.move(out / "clouds", tmp_path / "aside")
    shutil.rmtree(out / ".nebula/here")  # The worker here may hold a mirror of the same step.
    elsewhere = "--set=cloud.rented.ssh=next"
    assert "checkpoints are gone" in hosts.run(job, out, elsewhere, status=2)
    shutil.rmtree(out / "clouds", ignore_errors=True)
    shutil.move(tmp_path / "aside", out / "clouds")
    refusal = hosts.run(job, out, elsewhere, "--set=train.seed=1", status=2)
    assert "holds the run of another job (train.seed was 0 and is 1)" in refusal
    assert "no longer needs gpu" in hosts.run(job, out, elsewhere)
    assert_same_run(out, tmp_path / "calm")


@pytest.mark.soak
def test_a_rehearsal_goes_on_on_real_machines_and_recovers_from_divergence(
    mlp_job, hosts, tmp_path
):
    hosts.add("gpu")
    job = write(mlp_job, {}, {"ssh": "gpu"}, steps=60, lr_schedule="constant", clip_norm=0)
    out = tmp_path / "out"
    nebula("train", job, "--out", tmp_path / "calm")
    nebula("train", job, "--out", out, "--set=train.steps=20")
    said = hosts.run(job, out, "--set=train.learning_rate=1e30", status=1)
    assert "try a lower train.learning_rate" in said
    assert "Starting it again" not in said
    assert status(out)["state"] == "failed"
    hosts.run(job, out)
    assert losses(out) == losses(tmp_path / "calm")
    nebula("train", job, "--out", tmp_path / "short", "--set=train.steps=20")
    hosts.run(job, tmp_path / "next", "--from", tmp_path / "short")
    assert losses(tmp_path / "next") == losses(tmp_path / "calm")[20:]


@pytest.mark.soak
def test_neither_a_copy_nor_a_mistake_disturbs_a_run(mlp_job, hosts, tmp_path):
    gpu, out, copy = hosts.add("gpu"), tmp_path / "out", tmp_path / "copy"
    job = write(mlp_job, {}, {"ssh": "gpu"})
    nebula("train", job, "--out", tmp_path / "calm")
    command = hosts.start(job, out)
    command.wait_until(lambda: "Compiling" in command.said)
    hosts.slow(SLOW)
    command.wait_for_steps(15)
    command.wait_until(lambda: status(out)["mirror"])
    workers = gpu.workers()
    hosts.run(job, out, "--set=cloud.rented.memory=1kB", status=2)
    assert gpu.workers() == workers

    subprocess.run(["cp", "-a", out, copy])  # The workers may remove a file meanwhile.
    said = hosts.run(job, copy, "--set=train.learning_rate=0.05", "--set=train.steps=300")
    assert "Going on after step" in said
    hosts.slow(0)
    assert "running this job already" in hosts.run(job, out)
    assert_same_run(out, tmp_path / "calm")
    assert losses(copy)[:10] == losses(out)[:10]
    assert not list(gpu.home.glob("nebula-runs/run-*"))


def test_a_login_that_fails_names_the_cloud_and_the_cure(mlp_job, hosts, tmp_path):
    gpu, out = hosts.add("gpu"), tmp_path / "out"
    at_gpu = ["HostName 127.0.0.1", f"Port {gpu.cable.port}"]
    hosts.describe("stranger", *at_gpu, "HostKeyAlias another")
    hosts.describe("keyless", *at_gpu, "PubkeyAuthentication no")
    hosts.describe("off", "HostName 127.0.0.1", f"Port {ssh_hosts.free_port()}")
    hosts.describe("beyond", *at_gpu, "ProxyJump keyless")
    for name, exit_status, cause, cure in [
        ("stranger", 2, "Host key verification failed", "accept the host's key"),
        ("keyless", 2, "Permission denied", "add your public key"),
        ("beyond", 2, "Permission denied", "add your public key"),
        ("off", 1, "Connection refused", "check that the machine is running"),
    ]:
        said = hosts.run(write(mlp_job, {}, {"ssh": name}), out, status=exit_status)
        assert said.startswith('error: cannot log in to cloud "rented" (')
        assert cause in said
        assert cure in said
        assert not out.exists()
    assert len((hosts.folder / "known_hosts").read_text().splitlines()) == 1
    for command in ("status", "stop"):
        assert "holds no run" in nebula(command, out, status=2).stderr


@pytest.mark.soak
def test_a_machine_that_will_not_do_is_named_before_the_compiler_starts(mlp_job, hosts, tmp_path):
    gpu = hosts.add("gpu")
    hosts.add("strict", "AllowTcpForwarding no")
    (gpu.home / "file").touch()
    cases = [
        ({"ssh": "gpu", "folder": "file/below"}, 1, "set the cloud's folder to one where you may"),
        ({"ssh": "gpu", "replicas": 2}, 1, "install Open MPI"),
        ({"ssh": "gpu", "slurm": True}, 2, "has no sbatch"),
        ({"ssh": "gpu", "public_key": f"ed25519:{'0' * 64}"}, 2, "remove public_key"),
        ({"ssh": "strict"}, 1, "set AllowTcpForwarding"),
    ]
    if not shutil.which("nvidia-smi"):
        cases.append(({"ssh": "gpu", "device": "cuda"}, 2, "install NVIDIA's driver"))
    (small := gpu.home / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5m", "none", small]).returncode == 0:
        hosts.callback(subprocess.run, ["umount", "--lazy", small])
        cases.append(({"ssh": "gpu", "folder": "small"}, 1, "for the worker; free some"))
    for index, (rented, exit_status, cure) in enumerate(cases):
        said = hosts.run(write(mlp_job, {}, rented), tmp_path / str(index), status=exit_status)
        assert '"rented"' in said.partition("error: ")[2]
        assert cure in said
        assert "Compiling" not in said
