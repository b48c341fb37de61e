"""Tries the addresses of a job's clouds from this machine. It only connects, and sends nothing."""

import errno
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from nebula.console import format_duration
from nebula.doctor.finding import Finding, Verdict
from nebula.job import Job

_PATIENCE_SECONDS = 5


@dataclass(frozen=True)
class _Address:
    cloud: str
    text: str  # HOST:PORT, which the job's reader has checked

    @property
    def host(self) -> str:
        return self.text.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.text.rpartition(":")[2])


def check(job: Job, only: str | None) -> Iterator[Finding]:
    """`only` names the cloud that this machine is. Without it, the machine may be none of them."""
    addresses = {
        cloud["name"]: _Address(cloud["name"], cloud["address"])
        for cloud in job.settings["cloud"]
        if cloud["address"]
    }
    if only and only in addresses:
        yield _listen(addresses[only])
    for link in job.links:
        if only and only not in link.between:
            continue
        subject = f"link {' - '.join(link.between)}"
        listening = [addresses[end] for end in link.between if end in addresses]
        others = [address for address in listening if address.cloud != only]
        if not listening and any(cloud.ssh for cloud in job.clouds if cloud.name in link.between):
            yield Finding(Verdict.OK, subject, "`nebula run` leads it through SSH, and checks it")
        elif not listening:
            text = (
                "neither cloud has an address, which will do for `nebula train`; for real clouds "
                "give one an address, or give neb-run --listen and --peer"
            )
            yield Finding(Verdict.WARNING, subject, text)
        elif not others:
            yield Finding(Verdict.OK, subject, "the other cloud dials this one; check it there")
        # One end that can be dialled is enough, so only the sole way of this cloud can fail.
        is_sole_way = bool(only) and len(listening) == 1
        for address in others:
            yield _dial(subject, address, Verdict.FAILED if is_sole_way else Verdict.WARNING)


def _listen(address: _Address) -> Finding:
    """As neb-run does, this falls back on every interface if the address is not this machine's."""
    subject, port = f"cloud {address.cloud}", address.port
    try:
        try:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.inet_pton(family, address.host)
            socket.create_server((address.host, port), family=family).close()
        except OSError as failure:
            if failure.errno not in (None, errno.EADDRNOTAVAIL):
                raise
            socket.create_server(("", port)).close()
    except OSError as failure:
        if failure.errno == errno.EADDRINUSE:
            text = f"port {port} is taken; unless by this cloud's neb-run, choose another"
            return Finding(Verdict.WARNING, subject, text)
        return Finding(Verdict.FAILED, subject, f"cannot listen on {port}: {failure.strerror}")
    return Finding(Verdict.OK, subject, f"port {port} is free to listen on")


def _dial(subject: str, address: _Address, if_unreachable: Verdict) -> Finding:
    where = f"{address.cloud} at {address.text}"
    try:
        socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        start = time.monotonic()
        socket.create_connection((address.host, address.port), _PATIENCE_SECONDS).close()
    except (socket.gaierror, UnicodeError):
        return Finding(if_unreachable, subject, f"{where}: no host has that name")
    except ConnectionRefusedError:
        text = f"{where}: the host answers, but nothing listens; start neb-run there, and try again"
        return Finding(Verdict.WARNING, subject, text)
    except OSError as failure:
        cause = failure.strerror or f"no answer in {_PATIENCE_SECONDS} s"
        text = f"{where}: {cause}; check the address, and open that TCP port in its firewall"
        return Finding(if_unreachable, subject, text)
    waited = format_duration(time.monotonic() - start)
    return Finding(Verdict.OK, subject, f"{where} took a connection in {waited}")
