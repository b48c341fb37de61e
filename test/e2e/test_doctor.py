"""`nebula doctor` on a sound machine, and with things taken away. All addresses are loopback's."""

import os
import socket

import pytest

from harness import nebula, settings
from nebula import job as jobs
from nebula.doctor import devices, links
from nebula.doctor.finding import Verdict


def verdicts(result):
    """By subject, which is padded with two spaces or more."""
    lines = result.stdout.splitlines()
    return {line[8:].partition("  ")[0]: line[:8].strip() for line in lines}


def test_this_machine_trains():
    found = verdicts(nebula("doctor"))
    assert [found[subject] for subject in ("tools", "cache", "cpu")] == ["ok"] * 3
    assert {found[subject] for subject in ("cuda", "npu", "mpi")} <= {"ok", "absent"}


def test_a_job_fails_for_what_it_needs(mlp_job):
    (mlp_job.parent / "eval.safetensors").unlink()
    lacking = os.environ | {"NEBULA_OPENVINO": str(mlp_job.parent)}
    result = nebula("doctor", mlp_job, "--set=cloud.rented.device=npu", env=lacking, status=1)
    found = verdicts(result)
    assert (found["job"], found["cloud home"], found["cloud rented"]) == ("failed", "ok", "failed")
    assert found["link home - rented"] == "warning"
    assert "eval.safetensors" in result.stdout
    assert "needs OpenVINO" in result.stdout


def test_a_real_cloud_needs_only_its_own(mlp_job):
    (mlp_job.parent / "train.safetensors").unlink()
    with socket.create_server(("127.0.0.1", 0)) as home:
        address = f"127.0.0.1:{home.getsockname()[1]}"
        job = settings({"cloud.home.address": address, "cloud.home.device": "cuda"})
        found = verdicts(nebula("doctor", mlp_job, "--cloud=rented", *job))
    assert "cloud home" not in found
    assert (found["job"], found["link home - rented"]) == ("ok", "ok")
    assert "has no cloud" in nebula("doctor", mlp_job, "--cloud=far", status=2).stderr


def test_a_missing_linker_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    finding = next(devices.check_machine())
    assert finding.verdict is Verdict.FAILED
    assert "install lld" in finding.text


def test_wrong_arithmetic_is_noticed(monkeypatch):
    monkeypatch.setattr(devices, "_RATE", 0)  # Now the expected losses are not the job's.
    assert next(devices.check_machine()).verdict is Verdict.FAILED


def test_a_port_that_is_closed_or_taken_is_a_warning(mlp_job):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        job = jobs.load(mlp_job, [f"cloud.rented.address=127.0.0.1:{port.getsockname()[1]}"])
        (closed,) = links.check(job, "home")
        port.listen()
        taken, _ = links.check(job, "rented")
    free, _ = links.check(job, "rented")
    assert (closed.verdict, taken.verdict) == (Verdict.WARNING, Verdict.WARNING)
    assert "nothing listens" in closed.text
    assert free.verdict is Verdict.OK


@pytest.mark.parametrize(
    ("failure", "text"), [(socket.gaierror(), "no host has"), (TimeoutError(), "firewall")]
)
def test_a_peer_out_of_reach_fails_the_cloud_that_must_dial_it(failure, text, mlp_job, monkeypatch):
    def fail(*arguments, **options):
        raise failure

    job = jobs.load(mlp_job, ["cloud.rented.address=127.0.0.1:7400"])
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    (at_home,), (elsewhere,) = links.check(job, "home"), links.check(job, None)
    assert (at_home.verdict, elsewhere.verdict) == (Verdict.FAILED, Verdict.WARNING)
    assert text in at_home.text
