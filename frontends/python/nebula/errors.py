"""Failures that end a command with a message, and the exit status of each."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    FAILURE = 1
    BAD_INPUT = 2
    STOPPED = 75


class NebulaError(Exception):
    """A failure that is not the fault of the user's input."""

    status = Status.FAILURE


class InputError(NebulaError):
    """A fault in a job, model or data file. The message gives place, cause and remedy."""

    status = Status.BAD_INPUT


class Stopped(NebulaError):
    """Training stopped on request and saved its state; the same command resumes it."""

    status = Status.STOPPED


def from_status(status: int, message: str) -> NebulaError:
    """The error that passes on a C++ tool's exit status."""
    kinds = {int(kind.status): kind for kind in (InputError, Stopped)}
    return kinds.get(status, NebulaError)(message)
