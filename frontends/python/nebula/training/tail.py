"""Follows a text file that another process writes."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Tail:
    file: Path
    offset: int = 0
    _last_line: bytes = field(default=b"", init=False)

    def was_cut(self) -> bool:
        """Whether the last line that was read has since been dropped or replaced."""
        size = len(self._last_line)
        return self._read_at(self.offset - size, size) != self._last_line

    def read(self) -> list[str]:
        """The lines completed since the last call; none once the file has been cut."""
        text = self._read_at(self.offset - len(self._last_line))
        if not text.startswith(self._last_line):
            return []
        text = text.removeprefix(self._last_line)
        complete = text[: text.rfind(b"\n") + 1]
        self.offset += len(complete)
        if complete:
            self._last_line = complete[complete.rfind(b"\n", 0, -1) + 1 :]
        return [line.decode(errors="replace") for line in complete.splitlines()]

    def _read_at(self, offset: int, size: int = -1) -> bytes:
        try:
            with self.file.open("rb") as stream:
                stream.seek(offset)
                return stream.read(size)
        except FileNotFoundError:
            return b""
