"""How the two ends of each link find each other: at an address, or through SSH's forwarding.

A forwarded link is the same TLS connection, made to a port on loopback. It passes this machine:

    dialer --> its own 127.0.0.1 ==(-R)==> here ==(-L)==> the listener's 127.0.0.1 --> listener
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from nebula import console
from nebula.console import format_bandwidth, format_duration
from nebula.errors import NebulaError
from nebula.job import Job, Link
from nebula.remote import figures, machines, parallel
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected, Forward
from nebula.remote.state import Route, State

_LOOPBACK = "127.0.0.1"
# Below those that a system gives to outgoing connections.
_PORTS = range(20000, 32768)
# Each way. Enough for some hundred Mbit/s across an ocean; a faster link is taken to be that slow.
_BYTES_TO_MEASURE = 8_000_000
_BYTES_TO_TRY = 10_000
_SECONDS_TO_MEET = 10


@dataclass
class Ends:
    """One cloud's ends of its links."""

    options: list[str] = field(default_factory=list)  # of neb-run
    forwards: list[Forward] = field(default_factory=list)


class Wiring:
    def __init__(self, job: Job, sites: Mapping[str, Site], state: State) -> None:
        self._job, self._sites, self._state = job, sites, state
        self._addresses = {cloud.name: cloud.address for cloud in job.clouds}
        self._batch = {name for name in sites if state.machines[name].is_batch}
        self._public: set[str] = set()  # the clouds that listen at their addresses
        self._taken: set[int] = set()

    def find_routes(self) -> list[Route]:
        """Tries every link, and measures those that are new. No worker may be running."""
        direct = [self._try_addresses(link) for link in self._job.links]
        self._public = {route.listener for route in direct if route}
        links = zip(self._job.links, direct, strict=True)
        return [route or self._try_forwarding(link) for link, route in links]

    def lay(self, routes: Sequence[Route], *, is_trial: bool = False) -> dict[str, Ends]:
        """Chooses the ports. A trial runs on the login node of a cloud under Slurm."""
        ends: dict[str, Ends] = defaultdict(Ends)
        ports: dict[str, int] = {}
        for route in routes:
            dialer, listener = self._sites[route.dialer], self._sites[route.listener]
            is_on_a_node = route.listener in self._batch and not is_trial
            # The bundles have the job's addresses, which are not all in use.
            ends[route.dialer].options.append(f"--set=cloud.{route.listener}.address=")
            ends[route.listener].options.append(f"--set=cloud.{route.dialer}.address=")
            if route.listener not in ports:
                ports[route.listener], option = self._listen(route, is_on_a_node)
                ends[route.listener].options.append(option)
            port = ports[route.listener]
            if not route.address and (is_on_a_node or dialer.place.ssh != listener.place.ssh):
                if not listener.is_here:
                    host = "" if is_on_a_node else _LOOPBACK
                    ends[route.listener].forwards.append(Forward("-L", self._free(), host, port))
                    port = ends[route.listener].forwards[-1].port
                if not dialer.is_here:
                    forward = Forward("-R", self._free(dialer), _LOOPBACK, port)
                    ends[route.dialer].forwards.append(forward)
                    port = forward.port
            address = route.address or f"{_LOOPBACK}:{port}"
            ends[route.dialer].options.append(f"--peer={route.listener}={address}")
        return ends

    def _listen(self, route: Route, is_on_a_node: bool) -> tuple[int, str]:
        name, address = route.listener, self._addresses[route.listener]
        if address and (route.address or name in self._public):
            return int(address.rpartition(":")[2]), f"--set=cloud.{name}.address={address}"
        port = self._free(self._sites[name])
        return port, f"--listen={'0.0.0.0' if is_on_a_node else _LOOPBACK}:{port}"

    def _free(self, site: Site | None = None) -> int:
        """A port of that machine, or of this one."""
        if site:
            sockets = site.call("ports")
        else:
            sockets = "".join(file.read_text() for file in Path("/proc/net").glob("tcp*"))
        used = {int(port, 16) for port in re.findall(r"(?m)^\s*\d+: \w+:(\w{4}) ", sockets)}
        port = random.choice(sorted(set(_PORTS) - used - self._taken))
        self._taken.add(port)
        return port

    def _try_addresses(self, link: Link) -> Route | None:
        failures = []
        for dialer, listener in (link.between, link.between[::-1]):
            # Slurm may put the cloud on any node.
            if not (address := self._addresses[listener]) or listener in self._batch:
                continue
            try:
                return self._measure(Route(dialer, listener, address))
            except Disconnected:
                raise
            except NebulaError as failure:
                failures.append(
                    f'cloud "{dialer}" cannot reach cloud "{listener}" at {address} '
                    f"({_cause(failure)}), so their link goes through SSH; to link them directly, "
                    "correct the address, and open that TCP port in its firewall"
                )
        for message in failures:
            console.warn(message)
        return None

    def _try_forwarding(self, link: Link) -> Route:
        """A node can be reached from its login node, but cannot reach a forward that waits there.

        Otherwise a far cloud listens, since a port that is forwarded from here is free again the
        moment that the connection breaks.
        """
        dialer, listener = sorted(
            link.between,
            key=lambda end: (
                end in self._batch,
                end not in self._public,
                not self._sites[end].is_here,
            ),
        )
        names = f'clouds "{dialer}" and "{listener}"'
        if dialer in self._batch:
            raise self._job.error(
                f"link.{self._job.links.index(link)}.between",
                f"{names} are both under Slurm, so neither can reach the other; link each to a "
                "cloud that is not",
            )
        try:
            return self._measure(Route(dialer, listener, None))
        except Disconnected:
            raise
        except NebulaError as failure:
            raise NebulaError(
                f"{names} cannot be linked through SSH ({_cause(failure)}); set AllowTcpForwarding "
                "in their SSH servers, or give one an address that the other can reach"
            ) from None

    def _measure(self, route: Route) -> Route:
        names = (route.listener, route.dialer)
        keys = [self._state.machines[name].key for name in names[::-1]]
        known = self._state.route_between(names)
        if known and (known.listener, known.address) != (route.listener, route.address):
            known = None
        ends = self.lay([route], is_trial=True)
        options = [f"--probe-link={name}={self._state.machines[name].key}" for name in names]
        options += [f"--probe-bytes={_BYTES_TO_TRY if known else _BYTES_TO_MEASURE}"]
        options += [f"--key={machines.KEY_FILE}", f"--set=train.peer_timeout={_SECONDS_TO_MEET}s"]

        def probe(name: str) -> str | NebulaError:
            try:
                return machines.neb_run(self._sites[name], *options, *ends[name].options)
            except Disconnected:
                raise
            except NebulaError as failure:
                return failure

        try:
            for name in names:
                self._sites[name].forward(ends[name].forwards)
            heard, dialled = parallel.each(probe, names)
        finally:
            for name in names:
                self._sites[name].forward([])
        if isinstance(dialled, NebulaError):
            # Unless it could not even listen, the listener knows only that nobody came.
            raise heard if isinstance(heard, NebulaError) and "listen" in str(heard) else dialled
        if known:
            return known
        (found,) = json.loads(dialled)["links"]
        route = replace(route, keys=keys, bandwidth=found["bandwidth"], rtt=found["rtt"])
        console.say(
            f'The link from "{route.dialer}" to "{route.listener}", {self._way(route)}, has '
            f"{format_bandwidth(route.bandwidth)} and a round trip of {format_duration(route.rtt)}."
        )
        places = (self._sites[route.dialer].place, self._sites[route.listener].place)
        return figures.steady_route(places, route)

    def _way(self, route: Route) -> str:
        is_one = self._sites[route.dialer].place.ssh == self._sites[route.listener].place.ssh
        return (
            f"at {route.address}"
            if route.address
            else "on one machine"
            if is_one
            else "through SSH"
        )


def _cause(failure: NebulaError) -> str:
    """`neb-run` ends its account of a wait with the last thing that went wrong."""
    text = str(failure).partition("; ")[0]
    cause = re.search(r"waiting for .*? \((.*)\)$", text)
    return cause[1] if cause else text
