"""The script of `nebula slurm`, by itself and under Slurm."""

import os
import signal
import subprocess

import numpy as np
import pytest

import local_slurm
import ranks
from harness import TIMEOUT_SECONDS, checkpoint, losses, nebula, tool, wait_until, write_job


def test_paths_stay_text_and_a_stop_is_queued_again(mlp_job, tmp_path):
    run = "it's $(touch found) `x`\n#SBATCH"
    arguments = ["--cloud=rented", "--set=cloud.rented.replicas=3", "--bundle=-b", f"--run={run}"]
    script = nebula("slurm", mlp_job, *arguments).stdout
    assert "#SBATCH --ntasks=3\n#SBATCH --cpus-per-task=1\n" in script
    stand_ins = {
        "srun": 'printf "%s\\0" $SRUN_CPUS_PER_TASK "$@" > arguments; exit $STATUS',
        "squeue": "echo $STATE",
        "scontrol": 'echo "$@"',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    allocation = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "6"}
    for status, state, said in [
        (75, "RUNNING", "requeue 7\n"),
        (75, "SIGNALING", "requeue 7\n"),
        (75, "COMPLETING", ""),
        (1, "RUNNING", ""),
    ]:
        path = f"{tmp_path}:{os.environ['PATH']}"
        result = subprocess.run(
            ["bash", "-c", script, "script", "--peer=a b"],
            cwd=tmp_path,
            env={"PATH": path, "STATUS": str(status), "STATE": state} | allocation,
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stdout) == (status, said)
    given = (tmp_path / "arguments").read_text().split("\0")
    assert given[0] == "6"
    assert given[-4:-1] == ["./-b", f"--out={run}", "--peer=a b"]
    assert not (tmp_path / "found").exists()

    assert "--cloud: home, rented" in nebula("slurm", mlp_job, status=2).stderr


@pytest.mark.soak
@ranks.needs_mpi
@pytest.mark.skipif(not local_slurm.IS_AVAILABLE, reason="needs root, Slurm and munge")
def test_an_interrupted_job_ends_with_the_same_weights(mlp_job, tmp_path):
    """The slow link makes each save take longer than Slurm needs to kill a job."""
    steps = 45
    job = write_job(
        mlp_job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors"},
        train={"steps": steps, "batch_size": 16, "micro_batches": 2, "checkpoint_every": 0},
        partition={"cuts": "layer2"},
        cloud=[
            {"name": "home", "threads": 1, "address": "127.0.0.1:7400"},
            {"name": "rented", "threads": 1, "replicas": 2},
        ],
        link=[{"between": ["home", "rented"], "forward": "none", "backward": "none"}],
    )
    out = tmp_path / "out"
    bundles = ranks.compile_job(job, tmp_path / "bundles", {"link.0.rtt": "600ms"})
    run = out / "clouds/rented"
    nebula("slurm", job, "--cloud=rented", "--run", run, "--out", tmp_path / "rented.sh")
    home = [tool("neb-run"), bundles / "home", "--out", out / "clouds/home", "--slow-links"]

    with local_slurm.cluster() as slurm, ranks.started([*slurm.prefix, *home]) as peer:

        def submit():
            return slurm("sbatch", "--parsable", "rented.sh", "--slow-links", cwd=tmp_path)

        def log_of(number):
            return (tmp_path / f"slurm-{number}.out").read_text()

        def wait_for_a_step(number):
            reached = len(losses(run))
            wait_until(lambda: len(losses(run)) > reached or slurm.has_ended(number))
            assert not slurm.has_ended(number), log_of(number)

        def assert_becomes(number, state, has_saved=True):
            wait_until(lambda: slurm.field(number, "State") not in local_slurm.ON_THE_NODE)
            assert slurm.field(number, "State") == state, log_of(number)
            last = run / f"checkpoints/step-{len(losses(run))}"
            assert last.is_dir() == has_saved, log_of(number)

        first = submit()
        for interruption in [
            # A time limit within the script's notice, which Slurm sees in 30 s; then a pre-emption.
            ["scontrol", "update", f"JobId={first}", "TimeLimit=2"],
            ["sbatch", "-p", "urgent", "-n", "2", "-o", "/dev/null", "--wrap", "true"],
        ]:
            wait_for_a_step(first)
            slurm(*interruption)
            assert_becomes(first, "PENDING")
            # Slurm would hold the job back for two minutes. In the very second in which its old
            # credentials were revoked, the node would refuse it.
            slurm("scontrol", "update", f"JobId={first}", "StartTime=now+3", "TimeLimit=60")
        wait_for_a_step(first)
        slurm("scancel", first)
        assert_becomes(first, "CANCELLED")
        assert log_of(first).count("resuming from the checkpoint") == 2

        second = submit()
        wait_for_a_step(second)
        os.kill(slurm.process_of(second, task=1), signal.SIGKILL)
        assert_becomes(second, "FAILED", has_saved=False)
        assert "task 1: Killed" in log_of(second)

        third = submit()
        wait_for_a_step(third)
        assert_becomes(third, "COMPLETED")
        assert peer.wait(TIMEOUT_SECONDS) == 0, peer.stderr.read()

    whole = tmp_path / "whole"
    nebula("train", job, "--out", whole)
    assert losses(out / "clouds/home") == losses(whole)
    for kind in ("weights", "optimizer"):
        expected = checkpoint(whole, steps, kind)
        assert len(expected) >= 8
        np.testing.assert_equal(checkpoint(out, steps, kind), expected)
