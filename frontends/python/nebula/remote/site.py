"""A cloud's folder on its machine, and how site.sh is run there.

The login shell sees only one fixed command. The script and its arguments follow on the input, so no
name or path is ever read by a shell that might quote in another way.
"""

import copy
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, cast

from nebula import console
from nebula.console import format_bytes
from nebula.errors import InputError, NebulaError, Status
from nebula.remote import ssh
from nebula.remote.state import Place
from nebula.training.folder import TrainingFolder
from nebula.training.workers import last_error

_USUAL_FOLDER = "nebula-runs"
_SCRIPT = re.sub(r"(?m)^\s*(#.*\n)?", "", Path(__file__).with_suffix(".sh").read_text())
_BOOTSTRAP = ["sh", "-c", 'read -r line && eval "$line"']
# A login shell's start-up files may print before this.
_GREETING = b"nebula is here\n"
_NO_ROOM = re.compile("No space left on device|quota exceeded")
_FREE_DISK = "free some, or set the cloud's folder to one on a larger disk"


@dataclass(frozen=True)
class Session:
    input: IO[bytes]
    output: IO[bytes]


class Site:
    def __init__(self, place: Place, run: str, folder: TrainingFolder) -> None:
        """`run` names the run on every machine. `folder` is the one at home."""
        self.place, self.cloud = place, place.cloud
        usual = _USUAL_FOLDER if place.ssh else folder.private.absolute() / "here"
        self.path = Path(place.folder or usual, run, place.cloud)
        self._connection = (
            ssh.Connection(place.cloud, place.ssh, place.ssh_config, run) if place.ssh else None
        )
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._has_hung_up = False

    @property
    def is_here(self) -> bool:
        return not self._connection

    def connect(self, *, is_attended: bool = False) -> bool:
        """Returns whether it had to log in."""
        return bool(self._connection and self._connection.open(is_attended=is_attended))

    def forward(self, forwards: Collection[ssh.Forward]) -> None:
        if self._connection:
            self._connection.forward(forwards)

    def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def twin(self) -> "Site":
        """One on the same connection that can `hang_up` alone."""
        twin = copy.copy(self)
        twin._processes = set()
        return twin

    def hang_up(self) -> None:
        """Breaks off the sessions of other threads, and refuses any more."""
        self._has_hung_up = True
        for process in list(self._processes):
            process.kill()

    def call(self, function: str, *arguments: str, text: str = "") -> str:
        """Gives a function of site.sh the `text` as input, and returns what it prints."""
        with self.session(function, *arguments) as session:
            session.input.write(os.fsencode(text))
            session.input.close()
            return session.output.read().decode(errors="replace")

    def download(self, function: str, *arguments: str, into: Path) -> None:
        """Unpacks the archive that a function prints. Each file appears whole."""
        with self.session(function, *arguments) as session:
            if not cast(BufferedReader, session.output).peek(1):
                return
            with tarfile.open(fileobj=session.output, mode="r|*") as archive:
                for member in archive:
                    name = PurePosixPath(member.name)
                    if not member.isfile() or name.is_absolute() or ".." in name.parts:
                        raise NebulaError(f'cloud "{self.cloud}" sent {member.name!a}, unasked')
                    with _replacing(into / name) as partial, partial.open("wb") as file:
                        shutil.copyfileobj(cast(IO[bytes], archive.extractfile(member)), file)
                        file.flush()
                        os.fsync(file.fileno())

    def fetch(self, folder: str, names: Sequence[str], into: Path) -> None:
        """Gets those of the files that exist. They must be of the kind that never changes."""
        if not self.is_here:
            self.download("files", folder, *names, into=into)
            return
        for name in names:
            with suppress(FileNotFoundError):
                link(self.path / folder / name, into / name)

    def remove(self) -> None:
        """What was made of the data is not to stay on another's machine."""
        if self.is_here:
            return
        try:
            self.call("remove")
        except NebulaError as failure:
            console.warn(f"{self.path} stays on {self.place.ssh}, so remove it there: {failure}")

    def check_room(self, needed_bytes: int, purpose: str) -> None:
        free, total, block_bytes = map(int, self.call("disk").split())
        # Some network file systems give no figures.
        if total and (free_bytes := free * block_bytes) < needed_bytes:
            raise NebulaError(
                f'cloud "{self.cloud}" has {format_bytes(free_bytes)} free on the disk of '
                f"{self.path.parents[1]}, and needs {format_bytes(needed_bytes)} for {purpose}; "
                + _FREE_DISK
            )

    @contextmanager
    def session(self, function: str, *arguments: str) -> Iterator[Session]:
        """The function runs until its input is closed, at the latest when the block ends."""
        command = _BOOTSTRAP
        if self._connection:
            command = self._connection.command(shlex.join(_BOOTSTRAP))
        pipe = subprocess.PIPE
        with tempfile.TemporaryFile() as errors:
            # In a session of its own it does not hear Ctrl-C, which it may have to pass on.
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True
            )
            assert process.stdin and process.stdout
            self._processes.add(process)
            session, has_broken = Session(process.stdin, process.stdout), True
            try:
                with suppress(BrokenPipeError, EOFError, tarfile.ReadError):
                    self._begin(session, function, arguments)
                    yield session
                    process.stdin.close()
                    process.stdout.read()
                    has_broken = False
            except BaseException:
                process.kill()
                raise
            finally:
                with suppress(BrokenPipeError):
                    process.stdin.close()
                process.stdout.close()
                process.wait()
                self._processes.discard(process)
            if has_broken or process.returncode != 0:
                errors.seek(0)
                raise self._failure(process.returncode, errors.read().decode(errors="replace"))

    def _begin(self, session: Session, function: str, arguments: Sequence[str]) -> None:
        if self._has_hung_up:
            raise EOFError
        folder = str(self.path) if self.path.is_absolute() else f"./{self.path}"
        words = shlex.join([folder, function, *arguments])
        script = f"set -- {words}; echo {_GREETING.decode().strip()}; eval {shlex.quote(_SCRIPT)}"
        # Every line break stands between single quotes, where a variable can take its place.
        line = "n=$(printf '\\n.'); n=${n%.}; " + script.replace("\n", "'\"$n\"'")
        session.input.write(os.fsencode(line) + b"\n")
        session.input.flush()
        if not any(said.endswith(_GREETING) for said in session.output):
            raise EOFError

    def _failure(self, status: int, said: str) -> NebulaError:
        lines = [ssh.printable(line).strip() for line in said.splitlines() if line.strip()]
        if self._has_hung_up or (self._connection and (status == ssh.FAILED or status < 0)):
            return ssh.Disconnected(f'the connection to cloud "{self.cloud}" has broken')
        if full := next(filter(_NO_ROOM.search, lines), None):
            return NebulaError(f'the disk of cloud "{self.cloud}" is full ({full}); {_FREE_DISK}')
        if error := last_error(lines):
            kind = InputError if status == Status.BAD_INPUT else NebulaError
            return kind(f'cloud "{self.cloud}": {error}')
        cause = "; ".join(lines[-2:]) or f"a command ended with status {status}"
        if re.search("Permission denied|Read-only|Not a directory", cause):
            cause += "; set the cloud's folder to one where you may write and run programs"
        return NebulaError(f'cloud "{self.cloud}": {cause}')


def link(source: Path, target: Path) -> None:
    """Gives a file that never changes a second name, or a copy where that cannot be."""
    with _replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copy(source, partial)


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
