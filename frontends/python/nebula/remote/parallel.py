"""Does the same on several machines at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def start(function: Callable[[], _Result]) -> Future[_Result]:
    """Unlike a pool's, this thread does not hold up an interrupted command."""
    outcome: Future[_Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except Exception as failure:
            outcome.set_exception(failure)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def each(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Waits for all calls, and then raises the failure of the first item that had one."""
    outcomes = [start(partial(function, item)) for item in items]
    wait(outcomes)
    return [outcome.result() for outcome in outcomes]
