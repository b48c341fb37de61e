"""A cloud's `neb-run` process, and how all of a job's are started on this machine."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from nebula import console, processes, tools
from nebula.errors import NebulaError, Status, from_status
from nebula.job import Cloud, Job
from nebula.training import mpirun
from nebula.training.folder import TrainingFolder

# mpirun passes this signal on. At SIGTERM it kills its ranks before they can save.
_STOP = signal.SIGUSR1
_ERROR = "error: "


class Worker:
    """Its messages come through a pipe, so that they arrive even when the disk is full."""

    def __init__(
        self, cloud: Cloud, command: Sequence[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self.cloud = cloud
        self._log = log
        self._unlogged = self._unfinished_line = b""
        self._error: str | None = None
        self._was_told_to_stop = False
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._output = os.fdopen(ours, "rb")
        with os.fdopen(theirs, "wb") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **environment},
                # Outside our group it hears Ctrl-C once, from us; twice would mean "do not save".
                process_group=0,
                preexec_fn=partial(processes.die_with, os.getpid()),
            )

    @property
    def status(self) -> int | None:
        """None while it runs, and negative for a signal."""
        status = self._process.poll()
        if status and status > 128 and self.cloud.ranks > 1:
            status = 128 - status  # mpirun reports its ranks' signals as a shell would.
        # One that had only just started had no handler yet, and nothing to save.
        return Status.STOPPED if status == -_STOP and self._was_told_to_stop else status

    def stop(self) -> None:
        """Asks it to finish its step and save."""
        self._was_told_to_stop = True
        self._process.send_signal(_STOP)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.read_lines()
        self._output.close()

    def read_lines(self) -> list[str]:
        """What it has said since the last call, which also goes to its log."""
        text = self._output.read() or b""
        self._append_to_log(text)
        *lines, self._unfinished_line = (self._unfinished_line + text).split(b"\n")
        said = [line.decode(errors="replace") for line in lines]
        self._error = last_error(said) or self._error
        return said

    def failure(self) -> NebulaError:
        name, status = self.cloud.name, self.status or Status.FAILURE
        if status > 0:
            cause = self._error or f"exit status {status}; see {self._log}"
            return from_status(status, f'cloud "{name}" failed: {cause}')
        hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
        victim = "a rank of cloud" if self.cloud.ranks > 1 else "cloud"
        return NebulaError(
            f'{victim} "{name}" died: {signal.strsignal(-status)}{hint}. Its log is {self._log}. '
            "The same command resumes from the last checkpoint."
        )

    def _append_to_log(self, text: bytes) -> None:
        self._unlogged += text
        if self._unlogged:
            with suppress(OSError):
                self._log.parent.mkdir(exist_ok=True)
                with self._log.open("ab", buffering=0) as log:
                    self._unlogged = self._unlogged[log.write(self._unlogged) :]


def last_error(lines: Sequence[str]) -> str | None:
    """Of what `neb-run` has said."""
    errors = (line for line in reversed(lines) if line.startswith(_ERROR))
    return next((line.removeprefix(_ERROR) for line in errors), None)


def pass_on(cloud: str, lines: Sequence[str]) -> None:
    """Shows the warnings and notes among what `neb-run` has said."""
    for line in lines:
        if line.startswith(_ERROR):
            continue
        if warning := line.partition("warning: ")[2]:
            console.warn(f'cloud "{cloud}": {warning}')
        elif note := line.partition(f" {cloud}: note: ")[2]:
            console.say(f'Cloud "{cloud}": {note}.')


@contextmanager
def on_loopback(job: Job, folder: TrainingFolder) -> Iterator[list[Worker]]:
    """Starts a worker for each cloud. None outlives the block."""
    with ExitStack() as cleanup:
        # Every port is bound before any cloud starts, so no other program can take one meanwhile.
        addresses = {cloud.name: cleanup.enter_context(_reserved_address()) for cloud in job.clouds}
        commands = [_command(job, cloud, folder, addresses) for cloud in job.clouds]
        workers, cards = [], 0
        for cloud, command in zip(job.clouds, commands, strict=True):
            environment = {"NEBULA_FIRST_CARD": str(cards), "NCCL_SOCKET_IFNAME": "lo"}
            workers.append(Worker(cloud, command, environment, folder.log(cloud.name)))
            cleanup.callback(workers[-1].close)
            cards += cloud.ranks if cloud.has_own_memory else 0
        yield workers


@contextmanager
def _reserved_address() -> Iterator[str]:
    """While this does not listen, a cloud may bind the same port. mpirun passes no socket on."""
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{port.getsockname()[1]}"


def _command(
    job: Job, cloud: Cloud, folder: TrainingFolder, addresses: Mapping[str, str]
) -> list[str]:
    peers = [link.between[1] for link in job.links if link.between[0] == cloud.name]
    return [
        *(mpirun.command(cloud) if cloud.ranks > 1 else ()),
        str(tools.find("neb-run")),
        str(folder.bundle(cloud.name).absolute()),
        f"--out={folder.run(cloud.name)}",
        "--reopen",
        "--slow-links",
        f"--listen={addresses[cloud.name]}",
        *(f"--peer={peer}={addresses[peer]}" for peer in peers),
    ]
