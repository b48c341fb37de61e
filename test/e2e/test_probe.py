"""`nebula probe` on this machine, and between two hosts whose cable has a known rate."""

import json
import socket
import subprocess
from contextlib import ExitStack

import pytest

import namespaces
import ssh_hosts
from harness import TIMEOUT_SECONDS, nebula, settings, tool


def test_on_this_machine_and_into_the_plan(mlp_job, tmp_path):
    file = tmp_path / "measured.json"
    options = settings({"plan.measured": file.name, "link.0.rtt": "10ms"})
    nebula("probe", mlp_job, *options, "--out", file, "--seconds=0.1")

    found = json.loads(file.read_text())
    assert list(found["clouds"]) == ["home", "rented"]
    assert all(
        cloud["speed"] > 0 and cloud["memory_bytes"] > 1e8 for cloud in found["clouds"].values()
    )
    (link,) = found["links"]
    assert link["between"] == ["home", "rented"]
    assert link["rtt"] >= 0.010
    job = subprocess.check_output([tool("neb-compile"), mlp_job, *options, "--print-job"])
    assert json.loads(job)["link"][0]["bandwidth"] == link["bandwidth"]


def test_mistakes(mlp_job, tmp_path):
    def refusal(*options, out=tmp_path / "measured.json", status=2):
        return nebula("probe", mlp_job, "--out", out, *options, status=status).stderr

    assert "a folder that exists" in refusal(out=tmp_path / "absent/measured.json")
    assert "both --cloud NAME and --bundles DIR" in refusal("--cloud=home")
    assert "from 0.01 to 60" in refusal("--seconds=0")
    assert not list(tmp_path.glob("measured*"))


@pytest.mark.soak
@pytest.mark.parametrize("megabits", [1, 10, 100])
def test_between_hosts(mlp_job, tmp_path, megabits):
    """Home only dials out, and the rented cloud has only `neb-run`."""
    bundles, address = tmp_path / "bundles", f"{namespaces.ADDRESSES['rented']}:7400"
    nebula("compile", mlp_job, f"--set=cloud.rented.address={address}", "--out", bundles)
    commands = {
        "home": [tool("nebula"), "probe", mlp_job, "--cloud=home", "--bundles", bundles, "--out"],
        "rented": [tool("neb-run"), bundles / "rented", "--probe"],
    }
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(namespaces.two_hosts(f"{megabits}mbit"))
        except namespaces.Unavailable as reason:
            pytest.skip(str(reason))
        processes = []
        for cloud, command in commands.items():
            inside = ["ip", "netns", "exec", hosts[cloud], *command, tmp_path / f"{cloud}.json"]
            processes.append(stack.enter_context(subprocess.Popen(inside)))
            stack.callback(processes[-1].kill)
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]

    text = (tmp_path / "home.json").read_text()
    assert (tmp_path / "rented.json").read_text() == text
    bandwidth = json.loads(text)["links"][0]["bandwidth"]
    print(f"measured {bandwidth / 1e6:.3f} of {megabits} Mbit/s")
    # The cable also carries the headers of TCP, IP and Ethernet.
    assert 0.85 < bandwidth / (megabits * 1e6) < 1


def test_a_link_is_measured_without_bundles_within_a_budget_of_bytes(tmp_path):
    keys = {n: nebula("keygen", tmp_path / f"{n}.pem").stdout.strip() for n in ("home", "rented")}
    common = [tool("neb-run"), "--probe-link", *(f"{name}={key}" for name, key in keys.items())]
    common.append("--probe-bytes=1000000")
    with socket.create_server(("127.0.0.1", 0)) as port:
        cable = ssh_hosts.Cable(port.getsockname()[1])
        listening = [*common, f"--key={tmp_path}/rented.pem", f"--listen-fd={port.fileno()}"]
        with subprocess.Popen(listening, pass_fds=[port.fileno()], stdout=subprocess.PIPE) as far:
            dialling = [f"--key={tmp_path}/home.pem", f"--peer=rented=127.0.0.1:{cable.port}"]
            found = subprocess.check_output([*common, *dialling])
            assert far.stdout.read() == found
        cable.close()
    (link,) = json.loads(found)["links"]
    assert link["between"] == ["home", "rented"]
    assert link["bandwidth"] > 0
    assert 1_000_000 < cable.sent < 1_300_000
