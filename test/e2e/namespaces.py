"""Network namespaces that are joined to each other, and to nothing else."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

# These addresses exist only inside the namespaces, which have no route out.
ADDRESSES = {"home": "192.0.2.1", "rented": "192.0.2.2"}
MEETING_POINT = "198.51.100.100"
INTERFACE = "wan"


class Unavailable(Exception):
    pass


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def _made(hosts):
    """Yields the name of each host's namespace."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise Unavailable("making network namespaces takes root and iproute2")
    names = {host: f"nebula-{os.getpid()}-{host}" for host in hosts}
    with ExitStack() as cleanup:
        for name in names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode != 0:
                raise Unavailable("this system does not allow network namespaces")
            cleanup.callback(_run, f"ip netns delete {name}")
            _run(f"ip -n {name} link set lo up")
        yield names


@contextmanager
def around_a_meeting_point(*hosts):
    """Yields the namespaces. Each host has a cable to "meeting", at MEETING_POINT, and no route to
    any other. Its own address is 198.51.100.N, counted from 1.
    """
    with _made([*hosts, "meeting"]) as names:
        middle = names["meeting"]
        for index, host in enumerate(hosts, 1):
            own, address = names[host], f"198.51.100.{index}"
            _run(f"ip -n {own} link add {INTERFACE} type veth peer name {host} netns {middle}")
            _run(f"ip -n {own} address add {address} peer {MEETING_POINT} dev {INTERFACE}")
            _run(f"ip -n {middle} address add {MEETING_POINT} peer {address} dev {host}")
            _run(f"ip -n {own} link set {INTERFACE} up")
            _run(f"ip -n {middle} link set {host} up")
        yield names


@contextmanager
def two_hosts(rate="10mbit", round_trip=0.0):
    """Yields the namespace of each cloud. `tc` limits their one cable to `rate` each way."""
    with _made(ADDRESSES) as names, ExitStack() as cleanup:
        if round_trip:
            cleanup.enter_context(_delay_line(names, round_trip / 2))
        else:
            _run(
                f"ip -n {names['home']} link add {INTERFACE} type veth "
                f"peer name {INTERFACE} netns {names['rented']}"
            )
        for cloud, name in names.items():
            _run(f"ip -n {name} address add {ADDRESSES[cloud]}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
        if rate:
            limit(names, rate)
        yield names


def limit(names, rate):
    for name in names.values():
        bucket = f"tbf rate {rate} burst 16kb latency 100ms"
        _run(f"tc -n {name} qdisc replace dev {INTERFACE} root {bucket}")


@contextmanager
def _delay_line(names, seconds):
    script = Path(__file__).with_name("delay_line.py")
    command = [sys.executable, script, str(seconds), *names.values()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as line:
        try:
            if not line.stdout.readline():
                raise Unavailable("this system has no TUN devices")
            # Jumbo frames, since Python carries each packet.
            for name in names.values():
                _run(f"ip -n {name} link set {INTERFACE} mtu 9000 txqueuelen 20000")
            yield
        finally:
            line.kill()


def counted_bytes(namespace):
    """What the kernel has counted on the cable, in both directions."""
    (link,) = json.loads(_run(f"ip -n {namespace} -json -statistics link show {INTERFACE}"))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
