"""Closes the gap between checking a file and using it, without a second copy of a large model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from nebula.errors import InputError


class Watch:
    """Files are added before they are checked, and confirmed after they have been used."""

    def __init__(self) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {}

    def add(self, files: Iterable[Path]) -> None:
        for file in files:
            self._stamps.setdefault(file, _stamp(file))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A change of any file is an error, and is taken as the cause of a failure inside."""
        try:
            yield
        except Exception:
            self._confirm()
            raise
        self._confirm()

    def _confirm(self) -> None:
        for file, stamp in self._stamps.items():
            if _stamp(file) != stamp:
                raise InputError(
                    f"{file}: changed while the model was being written, so nothing was replaced; "
                    "run the command again"
                )


def _stamp(file: Path) -> tuple[int, ...] | None:
    """No program can write to a file and keep its change time."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
