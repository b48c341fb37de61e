"""Watches over all clouds of a deployment, decides when it has to end, and ends it."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nebula import console
from nebula.console import format_duration
from nebula.errors import InputError, NebulaError, Status
from nebula.remote import checkpoints, parallel
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected
from nebula.remote.state import Deployment, State
from nebula.remote.watch import Watch
from nebula.training import signals
from nebula.training.folder import TrainingFolder
from nebula.training.history import History

_POLL_SECONDS = 0.1
# Clouds that finish together leave within this time.
_SECONDS_TO_FOLLOW = 30
_SECONDS_TO_REPORT = 5
_SECONDS_BETWEEN_COPIES = (0.5, 10)  # after one that brought a new step, and at most


@dataclass(frozen=True)
class Outcome:
    """With nothing set, the machines have to be set up again."""

    has_finished: bool = False
    was_stopped: bool = False
    failure: NebulaError | None = None
    away: str | None = None  # a cloud that the others should go on without


class Supervision:
    def __init__(self, sites: Mapping[str, Site], state: State, folder: TrainingFolder) -> None:
        """A cloud that is not among the `sites` is taken to be gone."""
        assert state.deployment
        self._sites, self._state, self._folder = sites, state, folder
        self._deployment: Deployment = state.deployment
        self.watches = [
            Watch(sites[launch.place.cloud], launch, self._deployment, folder)
            for launch in self._deployment.launches
            if launch.place.cloud in sites
        ]
        self._first_finish: float | None = None
        self._indispensable: set[str] = set()

    def train(self, on_poll: Callable[[], None], can_leave: Callable[[str], bool]) -> Outcome:
        """Returns once the workers have stopped, and what they saved is home."""
        request = signals.StopRequest(lambda: None, signals.interrupt)
        with signals.handled(request), self._watching():
            with self._copying():
                while not (outcome := self._judge(request.is_made, can_leave)):
                    on_poll()
                    time.sleep(_POLL_SECONDS)
            if outcome.was_stopped:
                console.say("Stopping after this step; interrupt again to leave without waiting.")
            self._wind_down(on_poll)
            # Whichever cloud failed first, one with bad input is the cause.
            failures = (watch.failure for watch in self.watches)
            cause = next((it for it in failures if isinstance(it, InputError)), outcome.failure)
            self._bring_home(has_finished=outcome.has_finished)
        return Outcome(failure=cause) if outcome.failure else outcome

    def halt(self) -> None:
        """Stops workers that an earlier command has left, and brings home what they saved."""
        for watch in self.watches:
            watch.stop()
        with self._watching():
            self._wind_down(lambda: None)
            self._bring_home(has_finished=False)

    def save_history(self) -> None:
        """After a `halt`."""
        deployment = self._deployment
        history = History(self._folder, deployment.clouds, None, {}, self._state.saved_step)
        history.poll(absent=[*self.unreachable, *deployment.may_be_away])
        history.save()

    @property
    def unreachable(self) -> list[str]:
        reached = [watch.cloud for watch in self.watches if not watch.trouble]
        return [cloud for cloud in self._deployment.clouds if cloud not in reached]

    @property
    def silent_senders(self) -> list[str]:
        """Clouds that only stream run ahead, so a step that they lack by now is not theirs."""
        senders = (watch for watch in self.watches if watch.launch.may_be_away)
        return [it.cloud for it in senders if time.monotonic() - it.moved_at > _SECONDS_TO_REPORT]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            for watch in self.watches:
                watch.start()
            yield
        finally:
            for watch in self.watches:
                watch.close()

    def _judge(self, is_told_to_stop: bool, can_leave: Callable[[str], bool]) -> Outcome | None:
        for watch in self.watches:
            fault = watch.thread.exception() if watch.thread.done() else None
            if isinstance(failure := fault or watch.failure, NebulaError):
                return Outcome(failure=failure)
            if fault:
                raise fault
        ended = [it for it in self.watches if it.report and it.report.status == Status.OK]
        # If any may be away, each is a site with the whole model.
        needed = [it for it in self.watches if not it.launch.may_be_away] or ended or self.watches
        finished = [watch for watch in needed if watch in ended]
        if finished == needed and all(it.report and it.report.is_sound for it in needed):
            return Outcome(has_finished=True)
        if is_told_to_stop:
            return Outcome(was_stopped=True)
        if lost := [watch.cloud for watch in self.watches if watch.needs_setting_up]:
            console.say(f'Cloud "{lost[0]}" has to be set up again.')
            return Outcome()

        now = time.monotonic()
        self._first_finish = (self._first_finish or now) if finished else None
        if self._first_finish and now - self._first_finish > _SECONDS_TO_FOLLOW:
            self._first_finish = None
            # Those that are gone may have left all that they had in a mirror.
            if all(watch in finished or watch.trouble for watch in needed):
                return Outcome(has_finished=True)
            for watch in finished:
                watch.reopen()
        absences = (self._judge_absence(watch, can_leave) for watch in needed)
        return next(filter(None, absences), None)

    def _judge_absence(self, watch: Watch, can_leave: Callable[[str], bool]) -> Outcome | None:
        if watch.word not in ("unreachable", "queued"):
            self._indispensable.discard(watch.cloud)
            return None
        # Clouds that reach each other go on, whether or not this machine reaches them.
        moved_at = max(other.moved_at for other in self.watches)
        seconds = time.monotonic() - max(watch.seen_running_at, moved_at)
        # Sites that may be away could be training on where this machine cannot see them.
        limit = None if watch.launch.may_be_away else watch.launch.away_after
        # If none can be reached, it is this machine that is away.
        is_alone = len(self.unreachable) == len(self.watches)
        if limit and seconds >= limit and not is_alone and watch.cloud not in self._indispensable:
            if can_leave(watch.cloud):
                return Outcome(away=watch.cloud)
            self._indispensable.add(watch.cloud)
        if watch.trouble and seconds >= self._deployment.patience_seconds:
            return Outcome(
                failure=NebulaError(
                    f"gave up after {format_duration(seconds)}, which train.peer_timeout sets: "
                    f"{watch.trouble}"
                )
            )
        return None

    def _wind_down(self, on_poll: Callable[[], None]) -> None:
        self._state.is_running = False
        with suppress(OSError):  # A full disk must not keep the workers from stopping.
            self._state.save(self._folder)
        for watch in self.watches:
            if watch.thread.done() and not watch.has_ended:
                watch.start()
            watch.stop()
        while wait([watch.thread for watch in self.watches], _POLL_SECONDS).not_done:
            on_poll()
        on_poll()
        for watch in self.watches:
            watch.thread.result()

    def _bring_home(self, *, has_finished: bool) -> None:
        state, missing = self._state, self.unreachable
        reached = [site for cloud, site in self._sites.items() if cloud in self._deployment.clouds]
        reached = [site for site in reached if site.cloud not in missing]
        state.saved_step = checkpoints.bring_home(reached, self._deployment, self._folder)
        state.is_home = not missing
        deployment = self._deployment
        last = checkpoints.at_home(deployment, self._folder)
        state.is_trained = has_finished and last.is_last(deployment.steps, deployment.patience)
        state.save(self._folder)

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """Brings a checkpoint home whenever a mirror is due."""
        deployment, has_ended = self._deployment, threading.Event()
        sources = [
            (watch, watch.site.twin())
            for watch in self.watches
            if watch.site.is_here or not deployment.is_mirrored_here
        ]

        def copy_now_and_then() -> None:
            step, warned = checkpoints.at_home(deployment, self._folder).step, ""
            pause, longest = _SECONDS_BETWEEN_COPIES
            while (every := deployment.mirror_every) and not has_ended.wait(pause):
                runs = [watch.report.run for watch, _ in sources if watch.report]
                if all(run.get("common_step", 0) // every <= step // every for run in runs):
                    continue
                before, sites = step, [site for watch, site in sources if not watch.trouble]
                try:
                    step = checkpoints.copy_home(sites, deployment, self._folder, after=step)
                except Disconnected:
                    pass
                except (NebulaError, OSError) as failure:
                    if warned != (warned := str(failure)):
                        console.warn(f"no checkpoint could be copied home: {failure}")
                pause = _SECONDS_BETWEEN_COPIES[0] if step > before else min(2 * pause, longest)

        thread = parallel.start(copy_now_and_then)
        try:
            yield
        finally:
            has_ended.set()
            for _, site in sources:
                site.hang_up()
        thread.result()
