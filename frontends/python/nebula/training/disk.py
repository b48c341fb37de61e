"""A full disk holds a run up, and does not end it."""

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nebula import console
from nebula.errors import NebulaError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_SECONDS_BETWEEN_TRIES = 2

_Result = TypeVar("_Result")


@contextmanager
def skipped_if_full() -> Iterator[None]:
    """For a write that a later one makes up for."""
    try:
        yield
    except OSError as failure:
        if failure.errno not in _NO_ROOM:
            raise


def when_there_is_room(write: Callable[[], _Result], patience_seconds: float) -> _Result:
    """Calls `write` until it no longer fails for want of space."""
    deadline = None
    while True:
        try:
            return write()
        except OSError as failure:
            if failure.errno not in _NO_ROOM:
                raise
            if deadline is None:
                deadline = time.monotonic() + patience_seconds
                console.warn(f"waiting for room on the disk ({failure.strerror})")
            if time.monotonic() >= deadline:
                raise NebulaError(
                    f"gave up waiting for room on the disk ({failure.strerror}); the same command "
                    "resumes, and train.peer_timeout sets this limit"
                ) from failure
        time.sleep(_SECONDS_BETWEEN_TRIES)
