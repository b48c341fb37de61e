"""Puts a staged export in place, among the files that the user keeps there, such as .git/.

A folder that exists is changed file by file. All the old files go before any new one comes, and the
weights go first and come last. So after a kill at any point it holds one whole model, or none that
loads, and its record names every file that may be Nebula's.
"""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from filelock import FileLock, Timeout

from nebula.errors import InputError
from nebula.export.record import FILE_NAME, Record
from nebula.models import peft_loading
from nebula.models.source import GRAPH_FILE, INDEX_FILE, WEIGHTS_FILE

_SCRATCH = ".nebula-export"
# No model loads without its one of these.
_ENTRY_FILES = (GRAPH_FILE, WEIGHTS_FILE, INDEX_FILE, peft_loading.WEIGHTS_FILE)


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """An empty folder in `out`, which is held against a second export."""
    scratch, is_new = out / _SCRATCH, not out.exists()
    try:
        scratch.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as failure:
        raise InputError(f"cannot write to the folder {out}: {failure.strerror}") from None
    try:
        lock = FileLock(scratch / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another export is writing to {out}; wait for it") from None
    with lock:
        try:
            shutil.rmtree(scratch / "new", ignore_errors=True)
            (scratch / "new").mkdir()
            yield scratch / "new"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    out.rmdir()


def was_cut_short(out: Path) -> bool:
    return (out / _SCRATCH).exists()


def is_whole(folder: Path, plan_hash: str, step: int) -> bool:
    record = Record.load(folder)
    if not (record and record.is_whole and (record.plan_hash, record.step) == (plan_hash, step)):
        return False
    return all((folder / name).is_file() for name in record.files or ())


@dataclass(frozen=True)
class Replacement:
    staged: Path  # absent if the new export has no such folder
    target: Path
    record: Record

    def check(self, own_plans: Collection[str] | None) -> None:
        """Only an export of one of `own_plans` gives way; with None, any export does."""
        earlier = Record.load(self.target)
        if earlier and own_plans is not None and earlier.plan_hash not in own_plans:
            raise self._in_the_way("holds another model")
        if not self.staged.exists():
            return
        if self.target.exists() and not self.target.is_dir():
            raise self._in_the_way("is no folder")
        wanted = {*self._new_files(), *_ENTRY_FILES, *([] if earlier else [FILE_NAME])}
        for name in sorted(wanted - set(self._old_files())):
            if os.path.lexists(self.target / name):
                raise self._in_the_way(
                    f"holds {name}, which Nebula did not write"
                    if earlier
                    else "holds another model"
                )

    def withdraw(self) -> None:
        """Removes the earlier export's files."""
        if not Record.load(self.target):
            return
        old = self._old_files()
        self._write_record(self.target, sorted({*old, *self._new_files()}), is_whole=False)
        for name in reversed(_in_order(old)):
            (self.target / name).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in PurePath(name).parents[:-1]:
                    (self.target / folder).rmdir()
        if not self.staged.exists():
            (self.target / FILE_NAME).unlink()
            with suppress(OSError):
                self.target.rmdir()

    def install(self) -> None:
        if not self.staged.exists():
            return
        names = self._new_files()
        for name in names:
            _flush(self.staged / name)
        if not self.target.exists():
            self._write_record(self.staged, names, is_whole=True)
            self.staged.rename(self.target.resolve())
            return
        self._write_record(self.target, names, is_whole=False)
        for name in _in_order(names):
            (self.target / name).parent.mkdir(parents=True, exist_ok=True)
            _move(self.staged / name, self.target / name)
        self._write_record(self.target, names, is_whole=True)

    def _new_files(self) -> list[str]:
        files = filter(Path.is_file, self.staged.rglob("*"))
        return sorted(str(file.relative_to(self.staged)) for file in files)

    def _old_files(self) -> list[str]:
        earlier = Record.load(self.target)
        if not earlier:
            return []
        if earlier.files is None:  # Release 0.1 listed none, but wrote the same of the same run.
            return self._new_files()
        paths = map(PurePath, earlier.files)
        return [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]

    def _write_record(self, folder: Path, files: list[str], is_whole: bool) -> None:
        draft = self.staged.with_name(FILE_NAME)
        draft.write_text(str(replace(self.record, files=files, is_whole=is_whole)))
        _flush(draft)
        _move(draft, folder / FILE_NAME)

    def _in_the_way(self, reason: str) -> InputError:
        return InputError(f"{self.target} {reason}; move that away, or choose another --out folder")


def _in_order(names: Collection[str]) -> list[str]:
    return sorted(names, key=lambda name: (name in _ENTRY_FILES, name.endswith(_ENTRY_FILES), name))


def _move(file: Path, target: Path) -> None:
    """By way of a second name, as the folder may be a link to another disk."""
    arriving = target.with_name(".nebula-arriving")
    shutil.move(file, arriving)
    arriving.replace(target)


def _flush(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
