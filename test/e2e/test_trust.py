"""Nothing made from a data set goes to a cloud that its `trust` or `share_with` does not name."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from harness import TIMEOUT_SECONDS, losses, nebula, settings, tool, topology, write_job

LINE = 'trust = ["rented"]'


@pytest.fixture
def job(mlp_job):
    """It has no `trust`."""
    lines = mlp_job.read_text().splitlines(keepends=True)
    mlp_job.write_text("".join(line for line in lines if not line.startswith("trust")))
    return mlp_job


def neb_compile(job, out, *flags, status=0, **values):
    command = [tool("neb-compile"), job, "--out", out, *flags, *settings(values)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stderr


def plan_hash(out):
    return json.loads((out / "plan.json").read_text())["plan_hash"]


def test_compiling_shows_the_line_to_add(job, tmp_path):
    said = nebula("compile", job, "--out", tmp_path / "bundles", status=2).stderr
    assert 'job.toml:4: cloud "rented" would receive activations, gradients and updates' in said
    assert not (tmp_path / "bundles").exists()
    line = said.splitlines()[-1].strip()
    assert line == LINE
    job.write_text(job.read_text().replace("[data]\n", f"[data]\n{line}\n"))
    nebula("compile", job, "--out", tmp_path / "bundles")


def test_share_with_implies_trust_and_one_cloud_alone_needs_it_too(job, tmp_path):
    neb_compile(job, tmp_path / "shared", **{"data.share_with": "rented"})
    assert LINE in neb_compile(job, tmp_path / "alone", "--cloud=home", status=2)


def test_the_plan_says_what_each_cloud_could_learn(job):
    text = nebula("plan", job).stdout
    assert "it could rebuild the text and labels of the data from the activations" in text
    assert LINE in text
    assert "no raw data" not in text
    assert LINE not in nebula("plan", job, "--set=data.trust=rented").stdout


def test_a_relay_needs_trust(job, tmp_path):
    write_job(
        job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors", "trust": ["rented"]},
        cloud=topology(3)["cloud"],
        link=[{"between": ["home", "far"]}, {"between": ["far", "rented"]}],
    )
    relayed = {"partition.clouds": "[home,far,rented,far,home]"}
    relayed["partition.cuts"] = '["", "layer1", "", "layer3"]'
    assert 'trust = ["rented", "far"]' in neb_compile(job, tmp_path / "out", status=2, **relayed)


def test_bundles_that_are_there_already_need_trust_too(job, tmp_path):
    neb_compile(job, tmp_path / "out", **{"data.trust": "rented"})
    assert LINE in neb_compile(job, tmp_path / "out", status=2)


def test_a_rehearsal_needs_no_trust_and_its_bundles_stay_on_this_machine(job, tmp_path):
    run = tmp_path / "run"
    assert LINE in nebula("train", job, "--out", run).stderr
    assert len(losses(run)) == 40

    # The refusal comes before any socket is opened.
    for flag in ("--peer=rented=0.0.0.0:7400", "--listen=0.0.0.0:7400"):
        command = [tool("neb-run"), run / "bundles/home", "--out", tmp_path / "real", flag]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert result.returncode == 2
        assert "is a rehearsal's bundle" in result.stderr

    # Nor does compiling over them make them real, until the line is there.
    bundles = shutil.copytree(run / "bundles", tmp_path / "bundles")
    assert LINE in neb_compile(job, bundles, status=2)
    neb_compile(job, bundles, **{"data.trust": "rented"})
    assert plan_hash(bundles) == plan_hash(run / "bundles")


@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_a_tunnel_does_not_take_a_rehearsal_elsewhere(job, tmp_path):
    """`rented` takes a socket of this machine's loopback into a network of its own."""
    neb_compile(job, tmp_path / "bundles", "--rehearsal")
    with socket.create_server(("127.0.0.1", 0)) as port, ExitStack() as cleanup:
        runs = {
            cloud: [tool("neb-run"), tmp_path / "bundles" / cloud, "--out", tmp_path / cloud]
            for cloud in ("home", "rented")
        }
        rented = ["unshare", "--net", *runs["rented"], f"--listen-fd={port.fileno()}"]
        far = cleanup.enter_context(subprocess.Popen(rented, pass_fds=[port.fileno()]))
        cleanup.callback(far.kill)
        home = [*runs["home"], f"--peer=rented=127.0.0.1:{port.getsockname()[1]}"]
        result = subprocess.run(home, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 2
    assert "a rehearsal's bundles run only with each other on one machine" in result.stderr
    assert losses(tmp_path / "home") == []
