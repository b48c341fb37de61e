"""The output folder of `nebula train` or `nebula run`: its layout, and whose it is.

What lies in clouds/ is written by `neb-run` alone, or under `nebula run` copied from what it wrote.
"""

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nebula.errors import InputError
from nebula.training.run_record import RunRecord

# What training writes, and so would overwrite in a folder that is someone else's.
_OUTPUTS = (
    *("model", "adapter", "bundles", "clouds", "logs"),
    *("metrics.jsonl", "eval.jsonl", "summary.json"),
)


class InUse(InputError):
    """Another command holds the folder."""


@dataclass(frozen=True)
class TrainingFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.path / "eval.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def bundles(self) -> Path:
        return self.path / "bundles"

    @property
    def plan(self) -> Path:
        return self.bundles / "plan.json"

    @property
    def clouds(self) -> Path:
        return self.path / "clouds"

    @property
    def staging(self) -> Path:
        """Where the next bundles and their record wait."""
        return self.private / "next"

    @property
    def private(self) -> Path:
        return self.path / ".nebula"

    @property
    def remote_state(self) -> Path:
        """Only a folder of `nebula run` has it."""
        return self.private / "remote.json"

    def bundle(self, cloud: str) -> Path:
        return self.bundles / cloud

    def run(self, cloud: str) -> Path:
        return self.clouds / cloud

    def log(self, cloud: str) -> Path:
        return self.path / "logs" / f"{cloud}.log"

    def record(self) -> RunRecord | None:
        return RunRecord.read(self.record_file)

    def record_if_sound(self) -> RunRecord | None:
        """For those who only read the run, and can do without its record."""
        with suppress(InputError):
            return self.record()
        return None

    def runs(self) -> list[Path]:
        """The folders of the job's clouds, as far as they hold anything.

        A disk that is not mounted, or one that is purged of old files, leaves empty folders.
        """
        record = self.record_if_sound()
        runs = map(self.run, record.clouds) if record else self.clouds.glob("*")
        return sorted(run for run in runs if any(map(Path.is_file, run.rglob("*"))))

    def has_lost_all_runs(self) -> bool:
        return self.metrics.exists() and not self.runs()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the folder against a second command. An unused new one is removed again."""
        self._check_unclaimed()
        is_new = not self.path.exists()
        try:
            self.private.mkdir(parents=True, exist_ok=True)
        except OSError as failure:
            raise InputError(f"cannot make the folder {self.path}: {failure.strerror}") from None
        # NFS shares a file's lock between machines, but not a directory's.
        lock = FileLock(self.private / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            command = "run" if self.remote_state.exists() else "train"
            raise InUse(f"another `nebula {command}` is using {self.path}") from None
        try:
            yield
        finally:
            if not self.record_file.exists() and not self.staging.exists():
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.private.rmdir()
                    if is_new:
                        self.path.rmdir()
            lock.release()

    def _check_unclaimed(self) -> None:
        if self.record() or (self.staging / self.record_file.name).exists():
            return
        if self.plan.exists() and self.runs():
            raise InputError(
                f"{self.path} holds a run that has lost its {self.record_file.name}; to go on, "
                f"choose another --out folder, and add --from {shlex.quote(str(self.path))}"
            )
        for name in _OUTPUTS:
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} already holds {name}, which training would overwrite; "
                    "choose another --out folder"
                )


def cloud_runs(paths: Iterable[Path]) -> list[Path]:
    """Run folders as the user names them: a folder from `nebula train` stands for its clouds'."""
    return [run for path in paths for run in TrainingFolder(path).runs() or [path]]


def write_json(file: Path, value: object) -> None:
    """A reader finds the old content or the new, never a part, even after a power cut."""
    partial = file.with_name(f".{file.name}.partial")
    with partial.open("w") as stream:
        stream.write(json.dumps(value, indent=2) + "\n")
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)
