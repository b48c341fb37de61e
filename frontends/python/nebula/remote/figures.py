"""Adds to a job what was found on its machines. Whatever the job states stands."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from nebula import cache
from nebula.errors import InputError
from nebula.job import Cloud, Job
from nebula.remote.state import Hardware, Place, Route, State
from nebula.training.folder import write_json

# A plan counts only tensors. The rest is for the process, and for the machine's other work.
_USABLE_SHARE = 0.9
# No two measurements agree, and a plan that followed them would never repeat. So an earlier figure
# stands until a new one is off by these factors. The planner's codecs allow for half the bandwidth.
_SPEED_FACTOR, _LINK_FACTOR = 1.5, 2
_NEGLIGIBLE_RTT = 0.005


def steady_hardware(place: Place, found: Hardware) -> Hardware:
    with _remembered([place.ssh, found.name, found.keys, found.cores]) as known:
        if not found.speed or not _is_near(known.get("speed"), found.speed, _SPEED_FACTOR):
            known["speed"] = found.speed
        # What the plan would take of the earlier figure must still be there.
        memory = known.get("memory_bytes", 0)
        if not _USABLE_SHARE * memory < found.memory_bytes < _SPEED_FACTOR * memory:
            known["memory_bytes"] = found.memory_bytes
        return replace(found, speed=known["speed"], memory_bytes=known["memory_bytes"])


def steady_route(ends: tuple[Place, Place], found: Route) -> Route:
    with _remembered([[end.ssh for end in ends], found.address]) as known:
        if not _is_near(known.get("bandwidth"), found.bandwidth, _LINK_FACTOR):
            known["bandwidth"] = found.bandwidth
        rtt = known["rtt"] + _NEGLIGIBLE_RTT if "rtt" in known else None
        if not _is_near(rtt, found.rtt + _NEGLIGIBLE_RTT, _LINK_FACTOR):
            known["rtt"] = found.rtt
        return replace(found, bandwidth=known["bandwidth"], rtt=known["rtt"])


def _is_near(earlier: float | None, now: float, factor: float) -> bool:
    return earlier is not None and now / factor <= earlier <= now * factor


@contextmanager
def _remembered(key: object) -> Iterator[dict[str, Any]]:
    file = cache.entry("machines", key, lambda entry: None) / "figures.json"
    known = {}
    with suppress(OSError, ValueError):
        known = json.loads(file.read_bytes())
    yield known
    # Two clouds on one machine may write at once, and either's figures will do.
    with suppress(OSError):
        write_json(file, known)


def overrides(job: Job, state: State) -> list[str] | None:
    """As `--set` takes them. None if some machine or link has yet to be measured."""
    routes = [state.route_between(link.between) for link in job.links]
    if not all(routes) or any(cloud.name not in state.machines for cloud in job.clouds):
        return None
    values: dict[str, object] = {}
    for index, (cloud, table) in enumerate(zip(job.clouds, job.settings["cloud"], strict=True)):
        for key, value in _cloud_keys(job, cloud, state).items():
            # The job's own file of measurements gives values that have no line.
            is_measured = key in ("speed", "memory") and table[key] is not None
            if value and not is_measured and f"cloud.{index}.{key}" not in job.locations:
                values[f"cloud.{cloud.name}.{key}"] = value
    for index, (link, route) in enumerate(zip(job.links, filter(None, routes), strict=True)):
        if link.bandwidth is None:
            values[f"link.{index}.bandwidth"] = f"{route.bandwidth:.0f}bit/s"
            # What is measured now need not hold for the whole run.
            values[f"link.{index}.adapt"] = link.adapt
        if link.rtt is None:
            values[f"link.{index}.rtt"] = f"{route.rtt:f}s"
    return [f"{key}={json.dumps(value)}" for key, value in (values | _mirror_keys(job)).items()]


def _cloud_keys(job: Job, cloud: Cloud, state: State) -> Mapping[str, object]:
    machine = state.machines[cloud.name]
    hardware = machine.hardware
    if hardware.cards:
        ranks, threads = 1, None
    elif machine.is_batch:
        ranks, threads = cloud.ranks, hardware.cores
    else:
        # Clouds on one machine share its processor.
        fellows = [other for other in job.clouds if other.ssh == cloud.ssh]
        ranks = sum(it.ranks for it in fellows if not state.machines[it.name].hardware.cards)
        threads = max(1, hardware.cores // ranks)
    memory = f"{_USABLE_SHARE * hardware.memory_bytes / ranks:.0f}B"
    found = {"threads": threads, "memory": memory, "speed": hardware.speed}
    return {**hardware.keys, **found, "public_key": machine.key}


def mirror_keepers(job: Job) -> dict[str, str] | None:
    """For each far cloud, a cloud on this machine that it can send its checkpoints to.

    None unless all have one. Of several models, that cloud need not be trusted with the others'.
    Sites that may leave get their state from each other.
    """
    if job.is_data_parallel and job.may_be_away:
        return None
    here = {cloud.name for cloud in job.clouds if not cloud.ssh}
    keepers = {}
    for cloud in (cloud for cloud in job.clouds if cloud.ssh):
        peers = [end for link in job.links if cloud.name in link.between for end in link.between]
        keeper = cloud.mirror_to or next((peer for peer in peers if peer in here), None)
        if not keeper or keeper not in here or (job.models and not cloud.mirror_to):
            return None
        keepers[cloud.name] = keeper
    return keepers


def _mirror_keys(job: Job) -> dict[str, object]:
    if keepers := mirror_keepers(job):
        return {f"cloud.{cloud}.mirror_to": keeper for cloud, keeper in keepers.items()}
    # Copies are then made of ordinary checkpoints, so those must come often enough.
    saves, mirrors = (job.settings["train"][key] for key in ("checkpoint_every", "mirror_every"))
    is_too_rare = keepers is None and mirrors and not 0 < saves <= mirrors
    return {"train.checkpoint_every": mirrors} if is_too_rare else {}


@contextmanager
def blaming_the_job(job: Job, added: list[str]) -> Iterator[None]:
    """The compiler blames a `--set` that the user has never seen."""
    try:
        yield
    except InputError as failure:
        message = str(failure)
        for override in added:
            message = message.replace(f"--set {override}:", f"{job.path}, on these machines:")
        raise InputError(message) from None


def as_measured(job: Job) -> dict[str, Any]:
    """In the form of `nebula probe`'s file, so that another run can be given the same figures."""
    tables = job.settings["cloud"]
    clouds = {it["name"]: {"speed": it["speed"], "memory_bytes": it["memory"]} for it in tables}
    links = [
        {"between": it.between, "bandwidth": it.bandwidth, "rtt": it.rtt or None}
        for it in job.links
    ]
    return {"version": 1, "clouds": clouds, "links": links}
