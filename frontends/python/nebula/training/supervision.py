"""Watches over running workers until all have ended, and passes on requests to stop."""

import time
from collections.abc import Callable, Sequence

from nebula import console
from nebula.errors import Status
from nebula.training import signals
from nebula.training.workers import Worker, pass_on

_POLL_SECONDS = 0.05
# When one cloud fails the others often follow, and the first to exit need not be the cause.
_SECONDS_TO_FOLLOW = 1
_SECONDS_FOR_RANKS_TO_FOLLOW = 10
# An mpirun that has yet to start its ranks drops the signal, so it is repeated.
_SECONDS_BETWEEN_SIGNALS = 5


def supervise(workers: Sequence[Worker], on_poll: Callable[[], None]) -> bool:
    """Returns whether training finished, as against stopping on request."""
    watch = _Watch(workers)
    with signals.handled(watch.request):
        try:
            watch.until_all_end(on_poll)
        except Exception:
            # A fault of ours, as in scoring, is no reason to lose the steps since the last save.
            watch.stop()
            watch.until_all_end(lambda: None)
            raise
    if failed := watch.failed():
        # A cloud that was killed is blamed before one with bad input, and that before any other.
        blamed = min(failed, key=lambda w: ((w.status or 0) > 0, w.status != Status.BAD_INPUT))
        raise blamed.failure()
    return not watch.request.is_made and all(worker.status == Status.OK for worker in workers)


class _Watch:
    def __init__(self, workers: Sequence[Worker]) -> None:
        self.request = signals.StopRequest(self.stop, signals.interrupt)
        self._workers = workers
        self._told_to_stop_at: float | None = None
        self._has_announced_stop = False

    def stop(self) -> None:
        self._told_to_stop_at = time.monotonic()
        for worker in self._workers:
            worker.stop()

    def failed(self) -> list[Worker]:
        return [w for w in self._workers if w.status not in (None, Status.OK, Status.STOPPED)]

    def until_all_end(self, on_poll: Callable[[], None]) -> None:
        """After a failure, those that still run are not waited for long."""
        deadline = None
        while True:
            if self.failed():
                deadline = deadline or time.monotonic() + self._seconds_to_follow()
            have_ended = all(worker.status is not None for worker in self._workers)
            self._follow_stops()
            for worker in self._workers:
                pass_on(worker.cloud.name, worker.read_lines())
            on_poll()
            if have_ended or (deadline and time.monotonic() >= deadline):
                return
            time.sleep(_POLL_SECONDS)

    def _seconds_to_follow(self) -> float:
        """mpirun is slow to exit, and its cloud may be the cause of another's plain failure."""
        has_ranks = any(w.status is None and w.cloud.ranks > 1 for w in self._workers)
        is_plain = all(worker.status == Status.FAILURE for worker in self.failed())
        return _SECONDS_FOR_RANKS_TO_FOLLOW if has_ranks and is_plain else _SECONDS_TO_FOLLOW

    def _follow_stops(self) -> None:
        if self._told_to_stop_at is None:
            # The others would wait for it to come back, and here nothing would start it.
            if stopped := [w.cloud.name for w in self._workers if w.status == Status.STOPPED]:
                self.stop()
                console.say(f'Cloud "{stopped[0]}" was told to stop.')
        elif time.monotonic() - self._told_to_stop_at >= _SECONDS_BETWEEN_SIGNALS:
            self.stop()
        if self.request.is_made and not self._has_announced_stop:
            self._has_announced_stop = True
            console.say("Stopping after this step; interrupt again to stop without saving.")
