"""Keeps clouds/<cloud>/ at home a copy of the records in that cloud's run folder."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import takewhile
from pathlib import Path
from typing import Any

from nebula.errors import Status
from nebula.remote import ssh
from nebula.remote.site import Session, Site
from nebula.remote.state import Deployment
from nebula.training import disk, records
from nebula.training.folder import TrainingFolder, write_json
from nebula.training.workers import last_error

_SECTIONS = ("state", "ready", "node", "run", "timeline", "log", "metrics", "evaluations")
_START_OF_LOG = "nebula run starts a worker"


@dataclass(frozen=True)
class Report:
    """What a cloud's machine has said of its worker."""

    state: str  # idle, queued, running, died or ended
    status: int | None  # of one that has ended
    node: str | None  # the one that Slurm has given it
    run: Mapping[str, Any]  # its run.json
    is_sound: bool  # the folder has this deployment's files, and has not lost its run
    lines: list[str]  # of its log, since the last report

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def word(self) -> str:
        if self.status is None:
            return "starting" if self.state == "idle" else self.state
        words = {int(Status.OK): "finished", int(Status.STOPPED): "stopped"}
        return words.get(self.status, "failed" if self.status < 128 else "died")


class Copy:
    def __init__(self, site: Site, deployment: Deployment, folder: TrainingFolder) -> None:
        self._site, self._run, self._stamp = site, deployment.run_name, deployment.stamp
        self._path, self._whole_log = folder.run(site.cloud), folder.log(site.cloud)
        self._log = _GrowingFile(self._path / "neb-run.log")
        self._metrics = _GrowingFile(self._path / "metrics.jsonl")
        self._evaluations = _GrowingFile(self._path / "eval.jsonl")
        self._timeline = b""
        self._identity: Mapping[str, Any] = {}
        self._mark = secrets.token_hex(8)

    @property
    def step(self) -> int:
        """The last that the cloud has taken."""
        last = records.parse([self._metrics.last_line.decode(errors="replace")])
        return last[0]["step"] if last else 0

    def last_error(self) -> str | None:
        """Of the worker that was started last."""
        text = self._log.file.read_text(errors="replace") if self._log.file.exists() else ""
        return last_error([*map(ssh.printable, text.rpartition(_START_OF_LOG)[2].splitlines())])

    @contextmanager
    def watching(self) -> Iterator[Session]:
        with self._site.session("watch", self._run, self._mark) as session:
            yield session

    def update(self, session: Session) -> Report:
        growing = {"log": self._log, "metrics": self._metrics, "evaluations": self._evaluations}
        offsets = {name: file.offset for name, file in growing.items()}
        answer = self._ask(session, offsets)
        cut = [name for name, file in growing.items() if file.was_cut(answer[name])]
        if cut and answer["run"]:
            offsets |= dict.fromkeys(cut, 0)
            answer = self._ask(session, offsets)
        run = {}
        with suppress(ValueError):
            run = json.loads(answer["run"])

        lines: list[str] = []
        with disk.skipped_if_full():
            if answer["log"] and (lines := self._log.take(answer["log"], offsets["log"])):
                self._whole_log.parent.mkdir(exist_ok=True)
                with self._whole_log.open("a") as log:
                    log.writelines(f"{line}\n" for line in lines)
            if run:
                self._take_records(run, answer, offsets)
        state, _, status = answer["state"].decode().partition(" ")
        node = re.fullmatch(rb"([\w.:-]+)\n", answer["node"])
        has_lost_run = not run and (self._path / "run.json").exists()
        return Report(
            state,
            int(status) if status else None,
            node[1].decode() if node else None,
            run,
            answer["ready"].decode().strip() == self._stamp and not has_lost_run,
            [ssh.printable(line) for line in lines],
        )

    def fetch_results(self) -> None:
        """Those files that are of use only once they are whole."""
        for events in self._path.glob("events.out.tfevents.*"):
            events.unlink()
        (self._path / "summary.json").unlink(missing_ok=True)
        self._site.download("results", self._run, into=self._path)

    def _ask(self, session: Session, offsets: Mapping[str, int]) -> dict[str, bytes]:
        session.input.write(" ".join(map(str, offsets.values())).encode() + b"\n")
        session.input.flush()
        sections: list[bytes] = []
        lines: list[bytes] = []
        end = f"{self._mark}\n".encode()
        while len(sections) < len(_SECTIONS):
            if not (line := session.output.readline()):
                raise EOFError
            if line == end:
                sections.append(b"".join(lines).removesuffix(b"\n"))
                lines.clear()
            else:
                lines.append(line)
        return dict(zip(_SECTIONS, sections, strict=True))

    def _take_records(
        self, run: Mapping[str, Any], answer: Mapping[str, bytes], offsets: Mapping[str, int]
    ) -> None:
        if run != self._identity:
            self._path.mkdir(parents=True, exist_ok=True)
            write_json(self._path / "run.json", run)
            self._identity = run
        self._metrics.take(answer["metrics"], offsets["metrics"])
        # An evaluation is scored as soon as its line is there, so its predictions must come first.
        fresh = self._evaluations.unseen(answer["evaluations"], offsets["evaluations"])
        if names := [f"step-{line['step']}.safetensors" for line in records.parse(fresh)]:
            self._site.fetch(f"{self._run}/predictions", names, self._path / "predictions")
        self._evaluations.take(answer["evaluations"], offsets["evaluations"])
        if answer["timeline"] != self._timeline:
            self._site.download("timeline", self._run, into=self._path)
            self._timeline = answer["timeline"]


class _GrowingFile:
    """The whole lines of a far file that is appended to, and now and then cut short.

    It is asked for from `offset`, where the last line that is here starts. If the answer does not
    start with that line, the file was cut, and is asked for from its start.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self._note(_whole_lines(self._read(0)), 0)

    def was_cut(self, answer: bytes) -> bool:
        return not answer.startswith(self.last_line)

    def unseen(self, answer: bytes, offset: int) -> list[str]:
        """The lines of an answer from `offset` that are not here yet."""
        text = _whole_lines(answer)
        return text[self._shared(text, offset) :].decode(errors="replace").splitlines()

    def take(self, answer: bytes, offset: int) -> list[str]:
        """Writes and returns those lines, in place of any that the far file no longer has."""
        text = _whole_lines(answer)
        if (offset, text) == (self.offset, self.last_line) or (offset and self.was_cut(text)):
            return []
        fresh, shared = self.unseen(answer, offset), self._shared(text, offset)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("ab") as file:
            file.truncate(offset + shared)
            file.write(text[shared:])
        self._note(text, offset)
        return fresh

    def _shared(self, text: bytes, offset: int) -> int:
        """The size of the lines at its start that are here."""
        pairs = zip(BytesIO(self._read(offset)), BytesIO(text), strict=False)
        return sum(len(line) for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def _read(self, offset: int) -> bytes:
        with suppress(FileNotFoundError), self.file.open("rb") as file:
            file.seek(offset)
            return file.read()
        return b""

    def _note(self, text: bytes, offset: int) -> None:
        start = text.rfind(b"\n", 0, -1) + 1
        self.offset, self.last_line = offset + start, text[start:]


def _whole_lines(text: bytes) -> bytes:
    return text[: text.rfind(b"\n") + 1]
