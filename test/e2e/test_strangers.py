"""Clients that have no place in a run are refused at a cloud's port, and the run goes on."""

import contextlib
import socket
import ssl
import subprocess

from bare_clouds import Job, Run, tls_context
from harness import TIMEOUT_SECONDS, tool, wait_until


def hello_from(cloud):
    """`version` and `cloud` of Wire.proto's Hello, behind their size."""
    message = b"\x08\x01\x12" + bytes([len(cloud)]) + cloud.encode()
    return len(message).to_bytes(4, "little") + message


def connect(run):
    return socket.create_connection(("127.0.0.1", run.port_of("rented")), TIMEOUT_SECONDS)


def answer_to(run, key, message):
    context = tls_context(ssl.PROTOCOL_TLS_CLIENT, key, run.folder)
    with (
        contextlib.suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(connect(run)) as tls,
    ):
        tls.sendall(message)
        return tls.recv(1000)
    return b""


def test_strangers_are_refused_and_the_run_goes_on(tmp_path):
    job = Job(tmp_path, ("home", "rented", "far"), ["train.steps=1000000", "link.0.rtt=20ms"], 6)
    foreign, far = tmp_path / "foreign.pem", tmp_path / "bundles/far/key.pem"
    subprocess.run([tool("neb-run"), "--keygen", foreign], check=True, capture_output=True)
    visits = {
        "peer did not return a certificate": (None, hello_from("home")),
        "its key is not a peer's in this job": (foreign, hello_from("home")),
        'it calls itself "home" without that cloud\'s key': (far, hello_from("home")),
        "it sent a frame of 2147483647 bytes": (far, b"\xff\xff\xff\x7f"),
    }
    with Run(job, tmp_path / "run", "--slow-links") as run, contextlib.ExitStack() as sockets:
        run.start()
        run.reach(1)
        for reason, (key, message) in visits.items():
            assert answer_to(run, key, message) == b""
            wait_until(lambda reason=reason: reason in run.log("rented"))
        idle = [sockets.enter_context(connect(run)) for _ in range(100)]
        assert idle[0].recv(1) == b""

        # A second process with the right key and bundle, as from a script that is run twice.
        with Run(job, tmp_path / "twin", "--slow-links") as twin:
            twin.port_of = run.port_of
            twin.start("home")
            wait_until(lambda: "another process of this cloud is connected" in twin.log("home"))
        run.reach(len(run.lines("home")) + 5)
    for cloud in job.clouds:
        assert "restarted" not in run.log(cloud)
        assert "resuming" not in run.log(cloud)
