"""Starts a `neb-run` process for each cloud on loopback, and watches over them."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nebula import console, processes, tools
from nebula.errors import NebulaError, Status, from_status
from nebula.job import Job
from nebula.training.folder import TrainingFolder
from nebula.training.tail import Tail

_POLL_SECONDS = 0.05
# When one cloud fails the others often follow, and the first to exit need not be the cause.
_SECONDS_TO_FOLLOW = 0.5


@dataclass
class _Cloud:
    name: str
    process: subprocess.Popen[bytes]
    log: Tail

    def has_failed(self) -> bool:
        return self.process.poll() not in (None, Status.OK, Status.STOPPED)


def run(job: Job, folder: TrainingFolder, on_poll: Callable[[], None]) -> bool:
    """Returns whether training finished, as against stopping on a signal."""
    with ExitStack() as cleanup:
        requests = cleanup.enter_context(_stop_requests())
        clouds = _start_all(job, folder, cleanup)
        _watch(clouds, requests, on_poll)
        return all(cloud.process.returncode == Status.OK for cloud in clouds)


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects the signals that ask us to stop. One that `nohup` ignores stays ignored."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _start_all(job: Job, folder: TrainingFolder, cleanup: ExitStack) -> list[_Cloud]:
    """Every port is bound before any cloud starts, so no other program can take one meanwhile."""
    with ExitStack() as sockets:
        listeners = {
            cloud.name: sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            for cloud in job.clouds
        }
        clouds = []
        for name, listener in listeners.items():
            peers = [link.between[1] for link in job.links if link.between[0] == name]
            dials = [f"--peer={p}=127.0.0.1:{listeners[p].getsockname()[1]}" for p in peers]
            clouds.append(_start(name, folder, listener, dials))
            cleanup.callback(_kill, clouds[-1].process)
        return clouds


def _start(name: str, folder: TrainingFolder, listener: socket.socket, dials: list[str]) -> _Cloud:
    command: list[str | Path] = [tools.find("neb-run"), folder.bundle(name).absolute()]
    command += [f"--out={folder.run(name)}", "--slow-links", f"--listen-fd={listener.fileno()}"]
    log = folder.log(name)
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as output:
        tail = Tail(log, output.tell())
        process = subprocess.Popen(
            [*command, *dials],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            # Outside our group, a cloud hears Ctrl-C once, from us; twice would mean "do not save".
            process_group=0,
            preexec_fn=partial(processes.die_with, os.getpid()),
        )
    return _Cloud(name, process, tail)


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _watch(clouds: Sequence[_Cloud], requests: list[int], on_poll: Callable[[], None]) -> None:
    is_stopping = False
    while True:
        running = [cloud for cloud in clouds if cloud.process.poll() is None]
        on_poll()
        failures = {cloud.process.returncode for cloud in clouds if cloud.has_failed()}
        if is_stopping:
            # A cloud that had only just started had no handler yet, and nothing to save.
            failures.discard(-signal.SIGTERM)
        if failures:
            time.sleep(_SECONDS_TO_FOLLOW)
            raise _failure(clouds)
        for cloud in clouds:
            _relay_warnings(cloud)
        if not running or len(requests) > 1:
            return
        if not is_stopping and (reason := _reason_to_stop(clouds, requests)):
            is_stopping = True
            console.say(reason)
            for cloud in running:
                cloud.process.terminate()
        time.sleep(_POLL_SECONDS)


def _reason_to_stop(clouds: Sequence[_Cloud], requests: Sequence[int]) -> str | None:
    if requests:
        return "Stopping after this step; interrupt again to stop without saving."
    # The others would wait for it to come back, and here nothing would start it.
    stopped = (cloud for cloud in clouds if cloud.process.returncode == Status.STOPPED)
    return next((f'Cloud "{cloud.name}" was told to stop.' for cloud in stopped), None)


def _relay_warnings(cloud: _Cloud) -> None:
    for line in cloud.log.read():
        _, found, warning = line.partition("warning: ")
        if found:
            console.warn(f'cloud "{cloud.name}": {warning}')


def _failure(clouds: Sequence[_Cloud]) -> NebulaError:
    """Blames a cloud that was killed before one with bad input, and that before any other."""
    cloud = min(
        (cloud for cloud in clouds if cloud.has_failed()),
        key=lambda cloud: (cloud.process.returncode > 0, cloud.process.returncode != 2),
    )
    status = cloud.process.returncode
    if status < 0:
        hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
        return NebulaError(
            f'cloud "{cloud.name}" died: {signal.strsignal(-status)}{hint}. Its log is '
            f"{cloud.log.file}. The same command resumes from the last checkpoint."
        )
    _, found, cause = cloud.log.file.read_text(errors="replace").rpartition("error: ")
    cause = cause.strip() if found else f"exit status {status}; see {cloud.log.file}"
    return from_status(status, f'cloud "{cloud.name}" failed: {cause}')
