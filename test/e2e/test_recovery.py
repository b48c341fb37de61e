"""`neb-run` keeps its work, and others' files, through blow-ups, moves and lost terminals."""

import itertools
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save_file

from bare_clouds import CLASSES, Job, Run
from harness import TIMEOUT_SECONDS, read_lines, settings, tool, wait_until

CONSTANT = ("train.lr_schedule=constant", "train.checkpoint_every=2")


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """Its folder has a name that the linker would take for a pattern."""
    return Job(tmp_path_factory.mktemp("lone") / "top 10%", ["home"], CONSTANT, layers=2)


@pytest.fixture(scope="module")
def calm(lone, tmp_path_factory):
    out = tmp_path_factory.mktemp("calm")
    neb_run(lone, out)
    return out


def command(job, out, *flags, bundles="bundles"):
    return [tool("neb-run"), job.folder / bundles / "home", "--out", out, *flags]


def neb_run(job, out, *flags, status=0, **options):
    result = subprocess.run(
        command(job, out, *flags, **options),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == status, result.stderr
    return result.stderr


def find_checkpoint(*arguments):
    return json.loads(subprocess.check_output([tool("neb-run"), "--find-checkpoint", *arguments]))


def results(out):
    history = [(line["step"], line["loss"]) for line in read_lines(out / "metrics.jsonl")]
    return history, (out / "checkpoints/step-10/weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("rate", "steps", "message"),
    [
        (1e30, 1, "step 1: "),
        (1e12, 10, "so training stopped"),
        (3e5, 1, "step 1: the evaluation's loss is"),
        (1e5, 10, "step 10: the loss has risen"),
    ],
)
def test_a_lower_rate_after_a_blow_up_gives_the_calm_run(
    lone, calm, tmp_path, rate, steps, message
):
    wild = {"learning_rate": rate, "steps": steps, "checkpoint_every": 1, "keep_checkpoints": 1}
    flags = settings({f"train.{key}": value for key, value in wild.items()})
    assert message in neb_run(lone, tmp_path, *flags, status=1)
    for file in tmp_path.glob("checkpoints/*/*.safetensors"):
        assert all(np.isfinite(tensor).all() for tensor in load_file(file).values())
    assert not (tmp_path / "summary.json").exists()
    assert find_checkpoint(tmp_path)["step"] == 0
    neb_run(lone, tmp_path)
    assert results(tmp_path) == results(calm)


def test_a_weight_may_be_as_large_as_the_targets(tmp_path):
    job = Job(tmp_path, ["home"], layers=0)
    targets = np.full((len(job.ids), CLASSES), 1e12, np.float32)
    save_file({"ids": job.ids * 0, "labels": targets}, tmp_path / "rows.safetensors")
    values = {"model.loss": "mse", "model.freeze": '["embedding"]', "train.optimizer": "sgd"}
    values |= {"train.clip_norm": 0, "train.learning_rate": 0.01}
    compiler = [tool("neb-compile"), tmp_path / "job.toml", "--out", tmp_path / "regression"]
    subprocess.run([*compiler, *settings(values)], check=True)
    neb_run(job, tmp_path / "run", bundles="regression")
    history, weights = results(tmp_path / "run")
    assert history[-1][1] < history[0][1] / 5
    assert np.abs(load(weights)["head"]).max() > 1e9


def test_only_nebulas_own_files_are_replaced(lone, tmp_path):
    board = tmp_path / "events.out.tfevents.1700000000.laptop.4242.0"
    board.write_text("another program's")
    for steps in (2, 4):
        neb_run(lone, tmp_path, f"--set=train.steps={steps}")
    assert board.read_text() == "another program's"
    assert len(list(tmp_path.glob("events.out.tfevents.*"))) == 2

    for name in ("run.json", "timeline.json"):
        file = tmp_path / "of" / name / name
        file.parent.mkdir(parents=True)
        file.write_text('{"version": 1}')
        assert f"{name} that neb-run did not write" in neb_run(lone, file.parent, status=2)
        assert list(file.parent.iterdir()) == [file] and file.read_text() == '{"version": 1}'


def test_the_lock_is_on_a_file_that_is_open_for_writing(lone, tmp_path):
    """NFS passes no other kind to its server."""
    with subprocess.Popen(command(lone, tmp_path, "--set=train.steps=100000000")) as process:
        try:
            wait_until((tmp_path / "metrics.jsonl").exists)
            assert "another neb-run is using" in neb_run(lone, tmp_path, status=2)
            descriptors = [f"/proc/{process.pid}/fd/{n}" for n in range(3, 16)]
            (lock,) = (d for d in descriptors if os.path.realpath(d) == str(tmp_path / ".lock"))
            assert os.lstat(lock).st_mode & 0o200
            heir = subprocess.Popen(
                command(lone, tmp_path, "--reopen", "--set=train.steps=1"),
                stderr=subprocess.PIPE,
                text=True,
            )
            with pytest.raises(subprocess.TimeoutExpired):
                heir.wait(0.5)
        finally:
            process.terminate()
    assert "past train.steps = 1" in heir.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert not (tmp_path / ".lock").exists()


@pytest.mark.parametrize("redirection", ["<&- >&- 2>&-", "2> >(exit)"])
def test_a_stop_saves_when_nobody_reads_the_messages(lone, tmp_path, redirection):
    endless = command(lone, tmp_path, "--set=train.steps=100000000")
    with subprocess.Popen(["bash", "-c", f'exec "$@" {redirection}', "-", *endless]) as process:
        wait_until((tmp_path / "metrics.jsonl").exists)
        subprocess.run(["kill", "-HUP", str(process.pid)], check=True)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 75
    assert find_checkpoint(tmp_path)["step"] == len(read_lines(tmp_path / "metrics.jsonl"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_move_to_another_plan_may_be_killed_at_any_rename(lone, calm, tmp_path):
    def compile_from(run, bundles, *flags):
        shutil.rmtree(lone.folder / bundles, ignore_errors=True)
        options = ["--out", lone.folder / bundles, "--from", run, *flags]
        options += [f"--set={setting}" for setting in CONSTANT]
        subprocess.run([tool("neb-compile"), lone.folder / "job.toml", *options], check=True)

    before = tmp_path / "before"
    neb_run(lone, before, "--set=train.steps=4")
    compile_from(before, "moved", "--set=train.micro_batches=1")
    compile_from(before, "back")
    expected = results(calm)[0]
    for rename in itertools.count(1):
        killed = shutil.copytree(before, tmp_path / f"killed-{rename}")
        killer = ["strace", "-o/dev/null", "-erename", f"-einject=rename:signal=KILL:when={rename}"]
        if subprocess.run([*killer, *command(lone, killed, bundles="moved")]).returncode == 0:
            break
        assert find_checkpoint(killed)["step"] >= 4
        for bundles in ("moved", "back") if find_checkpoint(killed)["step"] == 4 else ("moved",):
            out = shutil.copytree(killed, tmp_path / f"{bundles}-{rename}")
            neb_run(lone, out, bundles=bundles)
            np.testing.assert_allclose(results(out)[0], expected, rtol=1e-5)
    assert rename > 8


def test_a_stop_leaves_all_that_is_needed_at_home(tmp_path):
    job = Job(tmp_path, settings=["cloud.rented.mirror_to=home", "train.steps=100000000"])
    never = settings({"train.checkpoint_every": 0, "train.mirror_every": 0})
    with Run(job, tmp_path / "run", *never) as run:
        run.start()
        run.reach(3)
        for process in run.processes.values():
            process.terminate()
        run.expect_exit(75)
    step = len(run.lines("home"))
    assert f'Cloud "home" has a copy of this one\'s step {step}' in run.log("rented")
    shutil.rmtree(run.folder / "rented")
    found = find_checkpoint(run.folder / "home")
    assert [(held["cloud"], held["step"]) for held in found["checkpoints"]] == [
        ("home", step),
        ("rented", step),
    ]

    shutil.rmtree(run.folder / "home/mirrors")
    assert 'cloud "rented" are missing' in find_checkpoint(run.folder / "home")["problem"]
    assert find_checkpoint(run.folder / "home", "--any-cloud")["step"] == step
    assert find_checkpoint(run.folder / "home", "--may-be-away=rented")["step"] == step


def test_a_slow_name_server_does_not_count_against_a_dial(tmp_path):
    compiler = shutil.which("cc") or shutil.which("clang-22")
    (tmp_path / "slow.c").write_text("""
        #include <dlfcn.h>
        #include <unistd.h>
        int getaddrinfo(const char *host, const char *port, const void *hints, void *results) {
          int (*real)(const char *, const char *, const void *, void *) =
              dlsym(RTLD_NEXT, "getaddrinfo");
          sleep(6);
          return real(host, port, hints, results);
        }
    """)
    library = tmp_path / "slow.so"
    build = [compiler, "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, tmp_path / "slow.c"]
    subprocess.run(build, check=True)

    class SlowRun(Run):
        def command(self, cloud, neb_run):
            return ["env", f"LD_PRELOAD={library}", *super().command(cloud, neb_run)]

    with SlowRun(Job(tmp_path, layers=2), tmp_path / "run", "--set=train.peer_timeout=60s") as run:
        assert len(run.finish().lines("home")) == 10
