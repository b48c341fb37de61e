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
from nebula.job import Cloud, Job
from nebula.training import mpirun
from nebula.training.folder import TrainingFolder
from nebula.training.tail import Tail

_POLL_SECONDS = 0.05
# When one cloud fails the others often follow, and the first to exit need not be the cause.
_SECONDS_TO_FOLLOW = 0.5
# mpirun passes this signal on. At SIGTERM it kills its ranks before they can save.
_STOP = signal.SIGUSR1
_SECONDS_BETWEEN_SIGNALS = 5


@dataclass
class _Cloud:
    name: str
    process: subprocess.Popen[bytes]
    log: Tail
    ranks: int

    @property
    def status(self) -> int:
        """Negative for a signal. mpirun reports its ranks' signals as a shell would."""
        status = self.process.poll() or 0
        return 128 - status if self.ranks > 1 and status > 128 else status

    def has_failed(self) -> bool:
        return self.status not in (Status.OK, Status.STOPPED)


def run(job: Job, folder: TrainingFolder, on_poll: Callable[[], None]) -> bool:
    """Returns whether training finished, as against stopping on a signal."""
    folder.reopen_runs()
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
    ports = {cloud.name: cleanup.enter_context(_reserve_port()) for cloud in job.clouds}
    clouds, cards = [], 0
    for cloud in job.clouds:
        peers = [link.between[1] for link in job.links if link.between[0] == cloud.name]
        dials = [f"--peer={peer}={_address(ports[peer])}" for peer in peers]
        network = [f"--listen={_address(ports[cloud.name])}", *dials]
        clouds.append(_start(cloud, folder, network, first_card=cards))
        cards += cloud.ranks if cloud.device == "cuda" else 0
        cleanup.callback(_kill, clouds[-1].process)
    return clouds


def _reserve_port() -> socket.socket:
    """While this does not listen, a cloud may bind the same port. mpirun passes no socket on."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port


def _address(port: socket.socket) -> str:
    return f"127.0.0.1:{port.getsockname()[1]}"


def _start(cloud: Cloud, folder: TrainingFolder, network: list[str], first_card: int) -> _Cloud:
    command: list[str | Path] = [tools.find("neb-run"), folder.bundle(cloud.name).absolute()]
    command += [f"--out={folder.run(cloud.name)}", "--slow-links", *network]
    if cloud.ranks > 1:
        command = [*mpirun.command(cloud), *command]
    log = folder.log(cloud.name)
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as output:
        tail = Tail(log, output.tell())
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"NEBULA_FIRST_CARD": str(first_card), "NCCL_SOCKET_IFNAME": "lo"},
            # Outside our group, a cloud hears Ctrl-C once, from us; twice would mean "do not save".
            process_group=0,
            preexec_fn=partial(processes.die_with, os.getpid()),
        )
    return _Cloud(cloud.name, process, tail, cloud.ranks)


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _watch(clouds: Sequence[_Cloud], requests: list[int], on_poll: Callable[[], None]) -> None:
    is_stopping, next_signal = False, 0.0
    while True:
        running = [cloud for cloud in clouds if cloud.process.poll() is None]
        on_poll()
        failures = {cloud.status for cloud in clouds if cloud.has_failed()}
        if is_stopping:
            # A cloud that had only just started had no handler yet, and nothing to save.
            failures.discard(-_STOP)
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
        # An mpirun that has yet to start its ranks drops the signal, so it is repeated.
        if is_stopping and time.monotonic() >= next_signal:
            next_signal = time.monotonic() + _SECONDS_BETWEEN_SIGNALS
            for cloud in running:
                cloud.process.send_signal(_STOP)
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
        key=lambda cloud: (cloud.status > 0, cloud.status != 2),
    )
    status = cloud.status
    if status < 0:
        hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
        victim = "a rank of cloud" if cloud.ranks > 1 else "cloud"
        return NebulaError(
            f'{victim} "{cloud.name}" died: {signal.strsignal(-status)}{hint}. Its log is '
            f"{cloud.log.file}. The same command resumes from the last checkpoint."
        )
    _, found, cause = cloud.log.file.read_text(errors="replace").rpartition("error: ")
    cause = cause.partition("\n")[0] if found else f"exit status {status}; see {cloud.log.file}"
    return from_status(status, f'cloud "{cloud.name}" failed: {cause}')
