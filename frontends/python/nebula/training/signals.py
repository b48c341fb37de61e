"""The signals that ask a command to stop: Ctrl-C, SIGTERM, and a terminal that closes."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

# `timeout` and other launchers pass on a Ctrl-C that the terminal has delivered too.
_SECONDS_OF_ECHO = 1


class StopRequest:
    """Tells a first request from the user's second. A terminal that closes sends two signals."""

    def __init__(self, stop: Callable[[], None], stop_at_once: Callable[[], None]) -> None:
        self._stop = stop
        self._stop_at_once = stop_at_once
        self._made_at: float | None = None

    @property
    def is_made(self) -> bool:
        return self._made_at is not None

    def __call__(self, number: int, frame: object) -> None:
        if self._made_at is None:
            self._made_at = time.monotonic()
            self._stop()
        elif number == signal.SIGINT and time.monotonic() - self._made_at >= _SECONDS_OF_ECHO:
            self._stop_at_once()


@contextmanager
def handled(request: StopRequest) -> Iterator[StopRequest]:
    """The request acts within the handler, so it gets through even while a message cannot."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under `nohup`
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, request) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def interrupting() -> AbstractContextManager[StopRequest]:
    """Each of the signals acts as Ctrl-C does. This is for work that has nothing to save."""
    return handled(StopRequest(interrupt, interrupt))


def interrupt() -> None:
    raise KeyboardInterrupt
