"""Reaches the machines of a job, and decides when to do without one."""

import time
from collections.abc import Iterable
from pathlib import Path

from nebula import console
from nebula.console import format_duration
from nebula.errors import InputError, from_status
from nebula.job import Cloud, Job
from nebula.remote import bundling, figures, machines, parallel, worker_folder
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Place, State
from nebula.training.folder import TrainingFolder

_SECONDS_BETWEEN_LOGINS = 3


class Fleet:
    def __init__(
        self, job: Job, ssh_config: Path | None, state: State, folder: TrainingFolder
    ) -> None:
        self._whole, self._state, self._folder = job, state, folder
        self._places = {it.name: machines.place_of(job, it, ssh_config) for it in job.clouds}
        self._sites: dict[Place, Site] = {}
        self._reached: set[str] = set()
        self.left_out: list[str] = []  # for as long as this command runs
        self.offline: dict[str, Disconnected] = {}  # those that only stream, and are not there
        self.job = job  # without those that are left out

    @property
    def omissions(self) -> list[str]:
        """As `--set` takes them."""
        return _omitting(self.left_out)

    @property
    def sites(self) -> dict[str, Site]:
        return {cloud.name: self.site_at(self._places[cloud.name]) for cloud in self.job.clouds}

    def site_at(self, place: Place) -> Site:
        if place not in self._sites:
            self._sites[place] = Site(place, self._state.run, self._folder)
        return self._sites[place]

    def assemble(self) -> None:
        """Logs in, one machine at a time since ssh may ask questions, and makes each ready."""
        self.offline.clear()
        for cloud in self.job.clouds:
            self._reach(cloud)
        state, sites = self._state, self.sites
        state.save(self._folder)
        present = [cloud for cloud in self.job.clouds if cloud.name not in self.offline]
        if any(cloud.ssh for cloud in present):
            worker_folder.installed()
        found = parallel.each(
            lambda it: machines.inspect(self.job, it, sites[it.name], state.machines.get(it.name)),
            present,
        )
        state.machines |= {cloud.name: it for cloud, it in zip(present, found, strict=True)}
        state.left_out = list(self.left_out)
        state.save(self._folder)

    def check(self, job: Job) -> None:
        """Plans it, with the figures that are known."""
        added = figures.overrides(job, self._state) or []
        with figures.blaming_the_job(job, added):
            bundling.inputs_of(job.overridden(added), self._folder).plan("--json")

    def can_leave(self, cloud: str) -> bool:
        """Whether the others hold the model without it. If not, the user is told why."""
        try:
            self.check(self._whole.overridden(_omitting([*self.left_out, cloud])))
        except InputError as failure:
            console.warn(f'the run cannot go on without cloud "{cloud}", and waits: {failure}')
            return False
        return True

    def leave_out(self, cloud: str) -> None:
        console.warn(
            f'cloud "{cloud}" stays away, so the run goes on without it; once it is back, the same '
            "command takes it in again"
        )
        self.left_out.append(cloud)
        self.job = self._whole.overridden(self.omissions)

    def disconnect(self) -> None:
        for site in self._sites.values():
            site.disconnect()

    def _reach(self, cloud: Cloud) -> None:
        """Only a machine that has been part of the run is waited for."""
        site, name, began = self.site_at(self._places[cloud.name]), cloud.name, time.monotonic()
        launches = self._state.deployment.launches if self._state.deployment else ()
        is_deployed = any(launch.place == site.place for launch in launches)
        away_after = cloud.away_after if is_deployed else None
        if cloud.away_after and name in self._state.left_out:
            away_after = 0
        waits = name in self._reached or away_after is not None
        is_first_try = True
        while True:
            try:
                site.connect(is_attended=is_first_try and name not in self._reached)
                self._reached.add(name)
                return
            except Disconnected as failure:
                waited = time.monotonic() - began
                if is_deployed and cloud.may_be_away:
                    self.offline[name] = failure
                    return
                if away_after is not None and waited >= away_after:
                    if self.can_leave(name):
                        self.leave_out(name)
                        return
                    away_after = None
                if not waits or waited >= self.job.patience_seconds:
                    raise from_status(failure.status, str(failure)) from None
                if is_first_try:
                    limit = format_duration(away_after or self.job.patience_seconds)
                    console.warn(f"{failure}. Trying again for {limit}")
            is_first_try = False
            time.sleep(_SECONDS_BETWEEN_LOGINS)


def _omitting(clouds: Iterable[str]) -> list[str]:
    return [f"cloud.{cloud}=" for cloud in clouds]
