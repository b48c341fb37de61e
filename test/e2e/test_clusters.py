"""Clouds of several ranks train as one process does, and stop, fail and resume as one."""

import json
import os
import signal
import subprocess

import pytest

import ranks
from harness import (
    TIMEOUT_SECONDS,
    losses,
    nebula,
    read_lines,
    settings,
    tool,
    wait_until,
    write_job,
)

pytestmark = ranks.needs_mpi

# Sums in another order differ by this much, after AdamW has had some steps to enlarge it.
TOLERANCE = 2e-4
# 200 rows in batches of 48 end each epoch with 8, which leaves most replicas nothing to do.
TRAIN = {"steps": 12, "batch_size": 48, "learning_rate": 0.02, "checkpoint_every": 4}


@pytest.fixture
def job(mlp_job):
    """Gives the perceptron's job with these clouds, the first two linked."""

    def write(*clouds, **train):
        names = ["home", "rented"][: len(clouds)]
        link = {"between": names, "forward": "none", "backward": "none"}
        return write_job(
            mlp_job,
            model={"source": "model.onnx", "loss": "cross_entropy"},
            data={"train": "train.safetensors", "eval": "eval.safetensors"},
            train=TRAIN | train,
            cloud=[{"name": n, "threads": 1, **c} for n, c in zip(names, clouds, strict=True)],
            link=[link] * (len(clouds) - 1),
        )

    return write


def train(job, out, *arguments):
    nebula("train", job, "--out", out, *arguments)
    return out


def summary(out):
    return json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize(
    ("clouds", "options"),
    [
        ([{"replicas": 2}, {"replicas": 3}], {}),
        ([{"devices": 2, "replicas": 2}], {}),
        *(
            pytest.param(clouds, options, marks=pytest.mark.soak)
            for clouds, options in [
                ([{"devices": 2}, {"devices": 2, "replicas": 2}], {}),
                ([{"replicas": 5}], {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1}),
            ]
        ),
    ],
    ids=str,
)
def test_ranks_train_as_one_process(clouds, options, job, tmp_path):
    alone = train(job({}, **options), tmp_path / "alone")
    out = train(job(*clouds, micro_batches=6, **options), tmp_path / "out")
    ranks.assert_same_run(out, alone, 12, TOLERANCE)
    assert summary(out)["eval"] == pytest.approx(summary(alone)["eval"], rel=TOLERANCE)
    counts = [cloud.get("devices", 1) * cloud.get("replicas", 1) for cloud in clouds]
    assert [len(cloud) for cloud in summary(out)["ranks"].values()] == counts


def test_a_run_goes_on_with_other_replicas(job, tmp_path):
    """The planner cuts the batch for the replicas, so the plan changes too."""
    file = job({}, lr_schedule="constant")
    alone, out = train(file, tmp_path / "alone"), tmp_path / "out"
    train(file, out, *settings({"train.steps": 6, "cloud.home.replicas": 2}))
    result = nebula("train", file, "--out", out, "--set=cloud.home.replicas=3")
    assert "cloud.0.replicas was 2 and is 3" in result.stderr
    assert "Resuming after step 6" in result.stderr
    ranks.assert_same_run(out, alone, 12, TOLERANCE)
    assert [line["step"] for line in read_lines(out / "eval.jsonl")] == [0, 6, 12]


def test_a_run_folder_takes_a_bundle_for_other_replicas(job, tmp_path):
    file, run = job({}, micro_batches=6), tmp_path / "run"
    for count, steps in ((2, 4), (1, 8)):
        bundles = ranks.compile_job(file, tmp_path / "bundles", {"cloud.home.replicas": count})
        command = [tool("neb-run"), bundles / "home", "--out", run, f"--set=train.steps={steps}"]
        result = ranks.run_ranks([*ranks.launcher(count), *command, "--profile"])
        assert result.returncode == 0, result.stderr
        if count == 2:
            check_overlap(json.loads((run / "trace.json").read_text())["traceEvents"])
    assert "resuming from the checkpoint of step 4" in result.stderr


def check_overlap(events):
    """Gradients are reduced part by part, and the weights gathered once."""
    names = [event["name"] for event in events if event.get("args", {}).get("step") == 1]
    assert len({name for name in names if name.startswith("reduce after weight_gradient")}) >= 3
    assert sum(name.startswith("gather after") for name in names) == 1


def test_a_dead_rank_ends_the_run_which_resumes_bit_for_bit(job, tmp_path):
    file = job({"replicas": 2}, {"replicas": 2}, micro_batches=4, steps=60, checkpoint_every=5)
    out = tmp_path / "out"
    command = [tool("nebula"), "train", file, "--out", out]
    for step, number, status, message in [
        (8, signal.SIGKILL, 1, 'a rank of cloud "rented" died: Killed'),
        (20, signal.SIGTERM, 75, "The same command resumes"),
    ]:
        with ranks.started([*command, "--set=link.0.rtt=4ms"]) as process:
            wait_until(lambda: process.poll() is not None or len(losses(out)) >= step)  # noqa: B023
            os.kill(ranks.find_rank(process.pid, "rented", 1), number)
            assert process.wait(TIMEOUT_SECONDS) == status
            assert message in process.stderr.read()
    train(file, out, "--set=link.0.rtt=4ms")
    ranks.assert_same_run(out, train(file, tmp_path / "whole", "--set=link.0.rtt=4ms"), 60, 0)


def test_wrong_ranks_are_refused_at_the_start(job, tmp_path):
    file, run = job({"replicas": 3}), tmp_path / "run"
    neb_run = [tool("neb-run"), ranks.compile_job(file, tmp_path / "a", {}) / "home", "--out", run]
    other = ranks.compile_job(file, tmp_path / "b", {"train.seed": 1}) / "home"
    for command, message in [
        (neb_run, "takes 3 ranks, and was started with 1; start neb-run with `mpirun -n 3`"),
        ([*ranks.launcher(2), *neb_run], "takes 3 ranks, and was started with 2"),
        ([*ranks.launcher(2), *neb_run, ":", "-n", "1", neb_run[0], other, *neb_run[2:]],
         "has another bundle than rank 0"),
    ]:  # fmt: skip
        result = ranks.run_ranks(command)
        assert (result.returncode, result.stderr.count(message)) == (2, 1), result.stderr
        assert not run.exists()


@pytest.mark.soak
def test_a_frozen_rank_ends_its_cloud(job, tmp_path):
    """mpirun sees nothing wrong with it."""
    bundles = ranks.compile_job(job({"replicas": 2}, steps=10**7), tmp_path / "bundles", {})
    run = tmp_path / "run"
    command = [*ranks.launcher(2), tool("neb-run"), bundles / "home", "--out", run]
    with ranks.started(command) as process:
        wait_until(lambda: losses(run))
        os.kill(ranks.find_rank(process.pid, "home", 1), signal.SIGSTOP)
        assert process.wait(TIMEOUT_SECONDS) == 1
        assert "rank 1 has been silent for 30" in process.stderr.read()


@pytest.mark.soak
def test_ranks_end_with_nebula_train(job, tmp_path):
    out = tmp_path / "out"
    command = [tool("nebula"), "train", job({"replicas": 2}, steps=10**7), "--out", out]
    with ranks.started(command) as process:
        wait_until(lambda: losses(out))
        pids = [str(ranks.find_rank(process.pid, "home", rank)) for rank in (0, 1)]
        process.kill()
    states = ["ps", "-o", "stat=", "-p", ",".join(pids)]
    wait_until(lambda: not subprocess.run(states, capture_output=True).stdout.strip(b"Z \n"))


def test_another_mpis_launcher_is_named(job, tmp_path):
    """MPICH's and Intel MPI's tell their processes the count in PMI_SIZE."""
    bundle = ranks.compile_job(job({"replicas": 2}), tmp_path / "bundles", {}) / "home"
    result = ranks.run_ranks(
        ["env", "PMI_SIZE=2", tool("neb-run"), bundle, "--out", tmp_path / "run"]
    )
    assert result.returncode == 2
    assert "launcher of MPICH" in result.stderr and "works only with Open MPI" in result.stderr


def test_the_library_that_the_launcher_names_is_loaded(job, tmp_path):
    """Open MPI 5's mpirun sets these. A library of version 4 cannot join its ranks."""
    bundle = ranks.compile_job(job({"replicas": 2}), tmp_path / "bundles", {}) / "home"
    (tmp_path / "libmpi.so.40").write_text("not a library")
    launched = ["env", "OMPI_COMM_WORLD_SIZE=2", f"OMPI_LIBDIR_LOC={tmp_path}"]
    result = ranks.run_ranks([*launched, tool("neb-run"), bundle, "--out", tmp_path / "run"])
    assert f"{tmp_path}/libmpi.so.40" in result.stderr
