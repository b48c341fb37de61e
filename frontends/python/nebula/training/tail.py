"""Follows a text file that another process writes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Tail:
    file: Path
    offset: int = 0

    def read(self) -> list[str]:
        """The lines completed since the last call."""
        try:
            with self.file.open("rb") as stream:
                stream.seek(self.offset)
                text = stream.read()
        except FileNotFoundError:
            return []
        complete = text[: text.rfind(b"\n") + 1]
        self.offset += len(complete)
        return [line.decode(errors="replace") for line in complete.splitlines()]
