"""Two network namespaces, joined by one slow cable and by nothing else."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

# These addresses exist only inside the two namespaces, which have no route out.
ADDRESSES = {"home": "192.0.2.1", "rented": "192.0.2.2"}
INTERFACE = "wan"


class Unavailable(Exception):
    pass


def _run(command):
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def two_hosts(rate="10mbit"):
    """Yields the namespace of each cloud. `tc` limits the cable to `rate` each way."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise Unavailable("making network namespaces takes root and iproute2")
    names = {cloud: f"nebula-{os.getpid()}-{cloud}" for cloud in ADDRESSES}
    with ExitStack() as cleanup:
        for name in names.values():
            if subprocess.run(["ip", "netns", "add", name]).returncode != 0:
                raise Unavailable("this system does not allow network namespaces")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(
            f"ip -n {names['home']} link add {INTERFACE} type veth "
            f"peer name {INTERFACE} netns {names['rented']}"
        )
        for cloud, name in names.items():
            _run(f"ip -n {name} address add {ADDRESSES[cloud]}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
            limit = f"tbf rate {rate} burst 16kb latency 100ms"
            _run(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield names


def counted_bytes(namespace):
    """What the kernel has counted on the cable, in both directions."""
    (link,) = json.loads(_run(f"ip -n {namespace} -json -statistics link show {INTERFACE}"))
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
