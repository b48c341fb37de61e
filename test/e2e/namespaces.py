"""Network namespaces that are joined to each other, and to nothing else."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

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
def two_hosts(rate="10mbit"):
    """Yields the namespace of each cloud. `tc` limits their one cable to `rate` each way."""
    with _made(ADDRESSES) as names:
        _run(
            f"ip -n {names['home']} link add {INTERFACE} type veth "
            f"peer name {INTERFACE} netns {names['rented']}"
        )
        for cloud, name in names.items():
            _run(f"ip -n {name} address add {ADDRESSES[cloud]}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            limit = f"tbf rate {rate} burst 16kb latency 100ms"
            _run(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield names


def counted_bytes(namespace):
    """What the kernel has counted on the cable, in both directions."""
    (link,) = json.loads(_run(f"ip -n {namespace} -json -statistics link show {INTERFACE}"))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
