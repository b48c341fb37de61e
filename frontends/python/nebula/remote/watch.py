"""Looks after one cloud's login, forwards, worker and records, on a thread of its own."""

import signal
import threading
import time
from dataclasses import replace

from nebula import console
from nebula.errors import NebulaError, Status, from_status
from nebula.remote import parallel
from nebula.remote.copies import Copy, Report
from nebula.remote.site import Site
from nebula.remote.ssh import Disconnected, NotForwarded
from nebula.remote.state import Deployment, Launch
from nebula.training.folder import TrainingFolder
from nebula.training.workers import pass_on

_POLL_SECONDS = 0.5
_MOST_SECONDS_BETWEEN_LOGINS = 30
# An mpirun that has yet to start its ranks drops the signal, so it is repeated.
_SECONDS_BETWEEN_SIGNALS = 5
# A server that has not noticed a broken connection keeps its ports, perhaps for hours.
_SECONDS_TO_FORWARD = 60
_SECONDS_TO_MEET = 20
_MOST_DEATHS_IN_A_ROW = 5


class Watch:
    """Other threads only read its attributes, and call `stop`, `reopen` and `close`."""

    def __init__(
        self, site: Site, launch: Launch, deployment: Deployment, folder: TrainingFolder
    ) -> None:
        self.site, self.launch, self.cloud = site.twin(), launch, site.cloud
        self.copy = Copy(self.site, deployment, folder)
        self.report: Report | None = None
        self.trouble: str | None = None  # why the machine cannot be reached
        self.seen_running_at = time.monotonic()
        self.moved_at = time.monotonic()  # when its step last changed
        self.needs_setting_up = False
        self.failure: NebulaError | None = None  # one that starting again will not mend
        self.has_ended = False  # after `stop`: so has the worker, or it cannot be reached
        self._run, self._log = deployment.run_name, folder.log(site.cloud)
        self._is_stopping = self._is_closed = self._reopens = False
        self._wake = threading.Event()
        self._next_signal = self._next_start = 0.0
        self._forwarded_at = self._started_at = time.monotonic()
        self._deaths = self._furthest_step = 0

    def start(self) -> None:
        self.thread = parallel.start(self._keep_connected)

    def stop(self) -> None:
        self._is_stopping = True
        self._wake.set()

    def reopen(self) -> None:
        """Starts a worker that has finished, as another still needs it."""
        self._reopens = True

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self.site.hang_up()

    @property
    def word(self) -> str:
        return "unreachable" if self.trouble else self.report.word if self.report else "starting"

    def _keep_connected(self) -> None:
        pause = 0.0
        while not (self._is_closed or self.has_ended):
            is_last_try, has_logged_in, report = self._is_stopping, False, self.report
            try:
                self.site.connect()
                has_logged_in = True
                self._follow()
            except Disconnected as failure:
                # One break says little. The next login tells whether the machine is there.
                pause = 0 if self.report is not report else pause
                if (pause or not has_logged_in) and not self._is_closed:
                    if not (self.trouble or self._is_stopping):
                        console.warn(f"{failure}. Trying again meanwhile")
                    self.trouble, self.has_ended = str(failure), is_last_try
                pause = min(0.5 + 1.5 * pause, _MOST_SECONDS_BETWEEN_LOGINS)
                self._sleep(0 if self.has_ended else pause)

    def _follow(self) -> None:
        with self.copy.watching() as session:
            self._forwarded_at = time.monotonic()
            while not (self._is_closed or self.has_ended):
                step = self.copy.step
                self._take(report := self.copy.update(session))
                if self.copy.step != step:
                    self.moved_at = time.monotonic()
                self._forward(report)
                if self._is_stopping:
                    self._wind_down(report)
                elif not report.is_sound:
                    self.needs_setting_up = True
                elif not report.is_active and not self.failure:
                    self._consider_starting(report)
                self._sleep(0 if self.has_ended else _POLL_SECONDS)

    def _take(self, report: Report) -> None:
        if self.trouble:
            console.say(f'Cloud "{self.cloud}" can be reached again.')
        if report.state == "queued" and self.word != "queued":
            console.say(f'Cloud "{self.cloud}" is waiting in Slurm\'s queue.')
        self.report, self.trouble = report, None
        if report.state == "running":
            self.seen_running_at = time.monotonic()
        pass_on(self.cloud, report.lines)
        # A worker does not warn of a wait at its start, but here it may not end by itself.
        if time.monotonic() - self._started_at > _SECONDS_TO_MEET:
            for line in report.lines:
                if wait := line.partition(f" {self.cloud}: waiting for ")[2]:
                    console.say(f'Cloud "{self.cloud}" is waiting for {wait}.')

    def _sleep(self, seconds: float) -> None:
        if self._wake.wait(seconds):
            self._wake.clear()

    def _forward(self, report: Report) -> None:
        forwards = [replace(it, host=it.host or report.node or "") for it in self.launch.forwards]
        try:
            self.site.forward([forward for forward in forwards if forward.host])
            self._forwarded_at = time.monotonic()
        except NotForwarded as failure:
            is_overdue = time.monotonic() - self._forwarded_at > _SECONDS_TO_FORWARD
            if is_overdue and not (self.needs_setting_up or self._is_stopping):
                console.warn(f"{failure}, so the run starts again on other ports")
                self.needs_setting_up = True

    def _wind_down(self, report: Report) -> None:
        if not report.is_active:
            if report.run:
                self.copy.fetch_results()
            self.site.call("release")  # of a copy that was broken off
            self.has_ended = True
        elif time.monotonic() >= self._next_signal:
            self.site.call("stop")
            self._next_signal = time.monotonic() + _SECONDS_BETWEEN_SIGNALS

    def _consider_starting(self, report: Report) -> None:
        if report.status == Status.OK and not self._reopens:
            return
        if not self._next_start and report.state != "idle" and report.status != Status.OK:
            self._note_death(report)
        if self.failure or time.monotonic() < self._next_start:
            return
        script = self.launch.batch_script
        function = "submit" if script else "start"
        self.site.call(function, self._run, *self.launch.command, text=script or "")
        self._started_at, self._next_start, self._reopens = time.monotonic(), 0, False

    def _note_death(self, report: Report) -> None:
        if self.copy.step > self._furthest_step:
            self._deaths, self._furthest_step = 0, self.copy.step
        self._deaths += 1
        account = f'cloud "{self.cloud}" {self._describe_end(report)}'
        is_diverged = report.status == Status.FAILURE and report.run.get("diverged")
        if report.status == Status.BAD_INPUT or is_diverged:
            self.failure = from_status(report.status or Status.FAILURE, account)
        elif self._deaths >= _MOST_DEATHS_IN_A_ROW:
            self.failure = NebulaError(
                f"{account}. It has ended {self._deaths} times without a new step; see {self._log}"
            )
        else:
            console.warn(f"{account}. Starting it again")
            self._next_start = time.monotonic() + 2 ** (self._deaths - 1) - 1

    def _describe_end(self, report: Report) -> str:
        if report.status is None:
            return "died"
        if report.status == Status.STOPPED:
            return "was told to stop"
        if report.status - 128 in signal.valid_signals():
            hint = ", perhaps for want of memory" if report.status - 128 == signal.SIGKILL else ""
            return f"died: {signal.strsignal(report.status - 128)}{hint}"
        return f"failed: {self.copy.last_error() or f'exit status {report.status}'}"
