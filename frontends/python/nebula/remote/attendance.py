"""DIR/.nebula/attendant.json: which `nebula run` is looking after the run, and what it sees.

Other commands learn from it how the run goes, and whom to ask to stop or to make way.
"""

import json
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from nebula import console
from nebula.errors import NebulaError, Status, Stopped, from_status
from nebula.remote.state import State
from nebula.training import records, signals
from nebula.training.display import Display
from nebula.training.folder import InUse, TrainingFolder, write_json
from nebula.training.tail import Tail

_MAKE_WAY = signal.SIGUSR2
_HAS_MADE_WAY = "Another `nebula run` has taken the run over."
_POLL_SECONDS = 0.2
# `nebula status` holds the folder while it asks the machines.
_SECONDS_FOR_THE_LOCK = 30


@dataclass(frozen=True)
class Note:
    pid: int
    birth: str  # tells the process from a later one with its id
    request: str  # a digest of the job that it was given
    steps: int = 0  # of the job; 0 while the machines are being set up
    clouds: Mapping[str, str] = field(default_factory=dict)  # a word for the state of each
    status: int | None = None  # with which it has ended,
    message: str = ""  # and its last words

    @classmethod
    def read(cls, folder: TrainingFolder) -> "Note | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(_file(folder).read_bytes()))
        return None

    @property
    def is_alive(self) -> bool:
        return _birth(self.pid) == self.birth

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def wait(self) -> None:
        while self.is_alive:
            time.sleep(_POLL_SECONDS)


class Attendance:
    def __init__(self, folder: TrainingFolder, request: str) -> None:
        self._folder = folder
        self._note = Note(os.getpid(), _birth(os.getpid()) or "", request)
        self._written: Note | None = None

    def tell(self, steps: int = 0, clouds: Mapping[str, str] | None = None) -> None:
        self._write(replace(self._note, steps=steps, clouds=clouds or {}))

    def end(self, status: int, message: str = "") -> None:
        if self._folder.remote_state.exists():
            self._write(replace(self._note, status=status, message=message))
        else:
            _file(self._folder).unlink(missing_ok=True)

    def _write(self, note: Note) -> None:
        if note != self._written:
            with suppress(OSError):
                write_json(_file(self._folder), asdict(note))
                self._written = note


@contextmanager
def attending(folder: TrainingFolder, request: str) -> Iterator[Attendance]:
    """Holds the folder. A command that has it already is followed if it trains this job on all its
    clouds, and otherwise told to make way.
    """

    def outlast(note: Note) -> None:
        state = State.load(folder)
        if note.request == request and not (state and state.left_out):
            _follow(folder, note)
        else:
            note.signal(_MAKE_WAY)
            note.wait()

    with ExitStack() as stack:
        _take_over(stack, folder, outlast)
        stack.callback(signal.signal, _MAKE_WAY, signal.signal(_MAKE_WAY, _make_way))
        attendance = Attendance(folder, request)
        attendance.tell()
        try:
            yield attendance
        except MadeWay:
            attendance.end(Status.STOPPED, _HAS_MADE_WAY)
            raise Stopped(_HAS_MADE_WAY) from None
        except NebulaError as failure:
            attendance.end(failure.status, str(failure))
            raise
        except KeyboardInterrupt:
            attendance.end(Status.STOPPED, "Interrupted.")
            raise
        attendance.end(Status.OK)


@contextmanager
def unattended(folder: TrainingFolder) -> Iterator[None]:
    """Holds the folder, once any command that is looking after the run has stopped it."""

    def ask_to_stop(note: Note) -> None:
        with console.working("Waiting for `nebula run` to save and stop"):
            note.signal(signal.SIGTERM)
            note.wait()

    with ExitStack() as stack:
        _take_over(stack, folder, ask_to_stop)
        yield


class MadeWay(BaseException):
    """The workers are another command's now. Like Ctrl-C, it may come at any point."""


def _make_way(number: int, frame: object) -> None:
    signal.signal(_MAKE_WAY, signal.SIG_IGN)
    raise MadeWay


def _take_over(stack: ExitStack, folder: TrainingFolder, outlast: Callable[[Note], None]) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
    while True:
        try:
            return stack.enter_context(folder.locked())
        except InUse:
            if (note := Note.read(folder)) and note.is_alive:
                outlast(note)
                deadline = time.monotonic() + _SECONDS_FOR_THE_LOCK
            elif not folder.remote_state.exists() or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _follow(folder: TrainingFolder, note: Note) -> None:
    """Shows the other command's progress, and ends as it does. Returns if it left work to do."""
    console.say(f"Following the run, which process {note.pid} is looking after.")
    request = signals.StopRequest(lambda: note.signal(signal.SIGTERM), signals.interrupt)
    with signals.handled(request):
        while note.is_alive:
            if steps := (Note.read(folder) or note).steps:
                _show_steps(folder, note, steps)
            time.sleep(_POLL_SECONDS)
    last = Note.read(folder)
    if last and last.birth == note.birth and last.status:
        raise from_status(last.status, last.message)
    if request.is_made:
        raise KeyboardInterrupt


def _show_steps(folder: TrainingFolder, note: Note, steps: int) -> None:
    tail = Tail(folder.metrics)
    earlier = records.parse(tail.read())
    with Display(steps, earlier[:-1]) as display:
        display.show_steps(earlier[-1:])
        while note.is_alive and not tail.was_cut():
            display.show_steps(records.parse(tail.read()))
            time.sleep(_POLL_SECONDS)


def _file(folder: TrainingFolder) -> Path:
    return folder.private / "attendant.json"


def _birth(pid: int) -> str | None:
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return None if state == "Z" else f"{boot} {pid} {fields[18]}"
    return None
