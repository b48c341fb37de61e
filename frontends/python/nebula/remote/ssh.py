"""One login to a machine, which all commands and forwards there share.

It is OpenSSH's own master process, so hosts, jumps, identities and host keys are as the user's
configuration has them. It outlives a command that is killed, and so do the links that it carries.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from nebula import cache
from nebula.errors import NebulaError, Status

FAILED = 255  # the exit status of ssh itself


def _options(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("-o", setting)]


# A cloud gets neither the user's agent nor what the configuration adds to a login by hand.
_PLAIN = ["-a", "-x", *_options("ClearAllForwardings=yes", "RemoteCommand=none")]
_PLAIN += _options("PermitLocalCommand=no")
# It ends an hour after its last command or forwarded connection, or after 30 s of silence.
_MASTER = ["-f", "-N", *_options("ControlMaster=yes", "ControlPersist=1h")]
_MASTER += _options("ServerAliveInterval=5", "ServerAliveCountMax=6")
_UNATTENDED = _options("BatchMode=yes", "ConnectTimeout=15")
# Without its master, a command must fail rather than log in by itself.
_CLIENT = _options("ControlMaster=no", "ProxyCommand=false")
# The process for a ProxyJump stays in our group, and must survive Ctrl-C to carry the stop.
_DEAF = ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh"]
_PROXY_HAS_ENDED = "UNKNOWN port 65535"

# What ssh says when the user has to act, and what they can do.
_CURES = {
    "Host key verification failed": "run `{ssh}` once, and accept the host's key if it is right",
    "Permission denied": "add your public key to that account, and check that `{ssh}` logs in",
    "Too many authentication failures": "give that host an IdentityFile, and IdentitiesOnly",
    "Could not resolve hostname": "correct the cloud's ssh, or add that Host to your configuration",
    "bad configuration option": "correct your SSH configuration",
}


class Disconnected(NebulaError):
    """The machine cannot be reached just now."""


class Refused(Disconnected):
    """It will not be until the user acts."""

    status = Status.BAD_INPUT


class NotForwarded(NebulaError):
    """The port is taken, or the server forbids it."""


@dataclass(frozen=True)
class Forward:
    option: str  # -L to listen here and connect from there, or -R for the other way
    port: int
    host: str
    host_port: int

    def __str__(self) -> str:
        return f"127.0.0.1:{self.port}:[{self.host}]:{self.host_port}"


class Connection:
    def __init__(self, cloud: str, destination: str, config: str | None, run: str) -> None:
        """Each `run` has logins of its own, and finds them again."""
        if not shutil.which("ssh"):
            raise NebulaError(f'cloud "{cloud}" needs ssh; install OpenSSH\'s client')
        self._cloud, self._destination, self._config = cloud, destination, config
        self._socket = _socket_folder() / cache.digest([run, cloud, destination, config])[:24]
        self._forwards: set[Forward] = set()

    def open(self, *, is_attended: bool = False) -> bool:
        """Returns whether it had to log in. If the user `is_attended`, ssh may ask questions."""
        if self._control("check").returncode == 0:
            return False
        self._socket.unlink(missing_ok=True)
        self._forwards.clear()
        said = self._try(*_MASTER, *_UNATTENDED)
        if said and _PROXY_HAS_ENDED in said and is_attended:
            # A master hides the messages of its ProxyJump.
            said = self._try("-S", "none", *_UNATTENDED, command=["exit"]) or said
        if said and is_attended and _cure_for(said) and sys.stdin and sys.stdin.isatty():
            said = self._try(*_MASTER, may_prompt=True)
        if said:
            raise self._failure(said)
        # A server sends small messages at once only if its first session was an interactive one.
        _run([*self._ssh("-tt", *_CLIENT), "exit"])
        return True

    def command(self, text: str) -> list[str]:
        """What runs `text` in the login shell there."""
        return [*self._ssh("-T", *_CLIENT), text]

    def forward(self, wanted: Collection[Forward]) -> None:
        """Ends any others that were asked for."""
        for forward in self._forwards - set(wanted):
            self._control("cancel", forward.option, str(forward))
            self._forwards.remove(forward)
        for forward in set(wanted) - self._forwards:
            answer = self._control("forward", forward.option, str(forward))
            if answer.returncode != 0 and self._control("check").returncode != 0:
                raise Disconnected(f'the connection to cloud "{self._cloud}" has broken')
            if answer.returncode != 0:
                raise NotForwarded(
                    f'cloud "{self._cloud}" does not forward port {forward.port} '
                    f"({_gist(answer.stderr)})"
                )
            self._forwards.add(forward)

    def close(self) -> None:
        self._control("exit")

    def _ssh(self, *options: str) -> list[str]:
        words = ["ssh", "-S", str(self._socket), *_PLAIN, *options]
        if self._config:
            # ProxyJump puts this path into a shell command as it is.
            words += ["-F", str(self._socket.with_suffix(".config"))]
        return [*words, "--", self._destination]

    def _control(self, *request: str) -> subprocess.CompletedProcess[str]:
        return _run(["ssh", "-F", "none", "-S", str(self._socket), "-O", *request, "master"])

    def _try(self, *options: str, command: Sequence[str] = (), may_prompt: bool = False) -> str:
        """Logs in, and returns what ssh said if it could not."""
        if self._config:
            self._socket.with_suffix(".config").unlink(missing_ok=True)
            self._socket.with_suffix(".config").symlink_to(self._config)
        # The master would hold a pipe open.
        with tempfile.TemporaryFile("w+", errors="replace") as said:
            status = subprocess.call(
                [*_DEAF, *self._ssh(*options), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=said,
                start_new_session=not may_prompt,
            )
            said.seek(0)
            return (said.read().strip() or f"ssh ended with status {status}") if status else ""

    def _failure(self, said: str) -> Disconnected:
        ssh = shlex.join(
            ["ssh", *(["-F", self._config] if self._config else []), self._destination]
        )
        cure = _cure_for(said)
        remedy = cure or "check that the machine is running, and that `{ssh}` reaches it"
        return (Refused if cure else Disconnected)(
            f'cannot log in to cloud "{self._cloud}" ({_gist(said)}); {remedy.format(ssh=ssh)}'
        )


def _cure_for(said: str) -> str | None:
    return next((cure for sign, cure in _CURES.items() if sign in said), None)


def _gist(said: str) -> str:
    """The line that has a cure, or else the first that speaks of this attempt."""
    lines = [line.strip() for line in said.splitlines() if line.strip()] or ["no reason is given"]
    telling = (line for line in lines if _cure_for(line) or line.startswith(("ssh: ", "channel ")))
    return printable(next(telling, lines[-1])).rstrip(".")


def printable(text: str) -> str:
    """Another machine's words must not be able to drive the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
        start_new_session=True,
    )


def _socket_folder() -> Path:
    """A socket's path must be short, and the same in every terminal. So it cannot follow TMPDIR."""
    folder = Path(f"/tmp/nebula-ssh-{os.getuid()}")
    folder.mkdir(stat.S_IRWXU, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise NebulaError(f"{folder} is open to other users; remove it")
    return folder
