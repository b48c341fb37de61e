"""Child processes that never outlive this one."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import TypeVar

from nebula import console
from nebula.errors import NebulaError

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl

_Result = TypeVar("_Result")


def die_with(parent: int) -> None:
    """Call in a child: the kernel kills it when `parent` ends, even if by SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def call_isolated(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Runs `function` in a new interpreter, whose imports and memory go when it returns."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _start_helper, (os.getpid(),)) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool as failure:
            raise NebulaError("a helper process was killed; is there enough memory?") from failure
        except KeyboardInterrupt:
            # The pool would wait for a helper that the signal did not reach.
            for helper in context.active_children():
                helper.kill()
            raise


def _start_helper(parent: int) -> None:
    die_with(parent)
    console.drop_unwritable_messages()
