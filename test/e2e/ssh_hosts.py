"""Machines for `nebula run`: real SSH servers, with keys and a configuration of their own."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import TIMEOUT_SECONDS, losses, tool, wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
# All that a machine has on its PATH: no Python, no compiler, and nothing of Nebula's.
TOOLS = (
    "sh cat cp date dirname env find gzip head id ln ls mkdir mv readlink rm rmdir sed setsid "
    "sleep stat tail tar uname"
)

SERVER = """\
ListenAddress {address}:{port}
HostKey {keys}/host
AuthorizedKeysFile {keys}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
"""
CLIENT = """\
Host *
  User {user}
  IdentityFile {keys}/user
  IdentitiesOnly yes
  IdentityAgent none
  HostKeyAlias machine
  StrictHostKeyChecking yes
  UserKnownHostsFile {keys}/known_hosts
  GlobalKnownHostsFile none
  KexAlgorithms curve25519-sha256
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def processes_in(folder):
    """The ids and names of the processes whose working folder is within `folder`."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (entry / "cwd").readlink().is_relative_to(folder):
                found[int(entry.name)] = (entry / "comm").read_text().strip()
    return found


def workers_in(folder):
    return [pid for pid, name in processes_in(folder).items() if name.startswith("neb-run")]


def kill_all_in(folder):
    while left := processes_in(folder):
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Cable:
    """Passes TCP on to a port. It counts what goes there, and can be slowed and cut."""

    def __init__(self, target):
        self.sent = 0
        self.delay = 0  # seconds for each read
        self.is_cut = False
        self._target, self._sockets = target, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Until `is_cut` is set back, no connection lasts."""
        self.is_cut = True
        while self._sockets:
            with suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._target)) as far:
            self._sockets += [near, far]
            if not self.is_cut:
                threading.Thread(target=self._pass, args=[far, near, False], daemon=True).start()
                self._pass(near, far, True)

    def _pass(self, source, target, counts):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                self.sent += len(data) * counts
                time.sleep(self.delay)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Host:
    def __init__(self, home, server, cable):
        self.home, self.cable, self._server = home, cable, server

    def workers(self):
        return workers_in(self.home)

    def switch_off(self):
        self._server.kill()
        self._server.wait()
        if self.cable:
            self.cable.cut()
        kill_all_in(self.home)

    def lose(self):
        """For good, and with its disk."""
        self.switch_off()
        shutil.rmtree(self.home)


class Hosts(ExitStack):
    """Whatever runs on them, or in a folder that `start` was given, ends with the block."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.config = folder, folder / "ssh_config"
        self._entries, self._hosts = [], {}
        for name in ("host", "user"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(command, check=True)
        (folder / "known_hosts").write_text(f"machine {(folder / 'host.pub').read_text()}")
        self.tools = folder / "bin"
        self.tools.mkdir()
        for name in TOOLS.split():
            (self.tools / name).symlink_to(shutil.which(name))
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)

    def __getitem__(self, name):
        return self._hosts[name]

    def add(self, name, *settings, environment=None, prefix=(), address=None, enter=None):
        """Starts a server on loopback behind a cable, or under `prefix` at port 22 of `address`.

        `enter` is a home folder and a command that runs its last argument there.
        """
        home = self.folder / name
        home.mkdir()
        port = 22 if address else free_port()
        variables = {"HOME": home, "PATH": self.tools, **(environment or {})}
        command = f"cd {home} && exec {shlex.join(enter[1]) if enter else 'sh -c'}"
        lines = [
            *settings,
            SERVER.format(address=address or "127.0.0.1", port=port, keys=self.folder),
            "SetEnv " + " ".join(f"{key}={value}" for key, value in variables.items()),
            f'ForceCommand {command} "$SSH_ORIGINAL_COMMAND"',
        ]
        configuration, log = (self.folder / f"{name}.{end}" for end in ("conf", "log"))
        configuration.write_text("\n".join(lines) + "\n")
        log.touch()
        server = subprocess.Popen([*prefix, SSHD, "-D", "-f", configuration, "-E", log], cwd=home)
        cable = None if address else Cable(port)
        host = self._hosts[name] = Host(enter[0] if enter else home, server, cable)
        if cable:
            self.callback(cable.close)
            self.describe(name, "HostName 127.0.0.1", f"Port {cable.port}")
        self.callback(host.switch_off)
        wait_until(lambda: "Server listening" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        return host

    def describe(self, name, *settings):
        """Adds an entry to the client's configuration, before all others."""
        self._entries.insert(0, "\n  ".join([f"Host {name}", *settings]))
        client = CLIENT.format(user=getpass.getuser(), keys=self.folder)
        self.config.write_text("\n".join([*self._entries, client]))

    def slow(self, seconds):
        for host in self._hosts.values():
            host.cable.delay = seconds

    def start(self, job, out, *arguments, prefix=(), config=None, env=None):
        command = [*prefix, tool("nebula"), "run", job, "--out", out, *arguments]
        command += ["--ssh-config", config or self.config]
        self.callback(kill_all_in, out)
        log = self.folder / f"nebula-{time.monotonic_ns()}.log"
        return self.enter_context(Command(command, job, out, log, env))

    def run(self, job, out, *arguments, status=0, **options):
        return self.start(job, out, *arguments, **options).finish(status)


class Command(subprocess.Popen):
    """A `nebula run` in the background."""

    def __init__(self, command, job, out, log, env):
        self.job, self.out, self._log = job, out, log
        with log.open("w") as said:
            super().__init__(
                command, stdin=subprocess.DEVNULL, stderr=said, cwd=out.parent, env=env
            )

    def __exit__(self, *failure):
        self.kill()
        super().__exit__(*failure)

    @property
    def said(self):
        return self._log.read_text()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.poll() is not None)
        assert self.poll() is None, self.said

    def wait_for_steps(self, count):
        """Until it has taken so many more."""
        goal = len(losses(self.out)) + count
        self.wait_until(lambda: len(losses(self.out)) >= goal)

    def finish(self, status=0):
        assert self.wait(TIMEOUT_SECONDS) == status, self.said
        assert "Traceback" not in self.said, self.said
        return self.said
