"""Decodes text files, and reads the two formats that are no more than lines."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nebula.data.records import SURROGATE, Place, Record, Table
from nebula.errors import InputError

# UTF-32's mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive; unpack it, or save it as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV UTF-8",
    b"PAR1\x15": "a Parquet file; end its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None  # the job's; a byte-order mark overrules it

    def lines(self) -> Iterator[str]:
        """Every line, ending in a line feed whichever line end the file has."""
        with self.open() as stream:
            for number, line in enumerate(stream, 1):
                if not line.isascii():
                    self.check_decoded(line, number)
                    # Files that were joined keep each part's mark.
                    line = line.removeprefix("\ufeff")
                yield line

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        """Bytes that do not decode come through as surrogates, for `check_decoded` to place."""
        try:
            with self.path.open("rb") as file:
                raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                encoding = self._encoding(raw.peek(64)[:64])
                yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as failure:
            raise InputError(f"{self.path}: the file is damaged or cut short ({failure})") from None

    def check_decoded(self, text: str, first_line: int) -> None:
        if found := SURROGATE.search(text):
            line = first_line + text.count("\n", 0, found.start())
            raise Place(self.path, line).error(
                f"byte 0x{ord(found.group()) & 0xFF:02X} is not {self.encoding or 'UTF-8'} text; "
                "save the file as UTF-8, or name its encoding under [data], such as "
                'encoding = "cp1252" for Windows in Western Europe and the Americas '
                "(`nebula init` takes it as --encoding)"
            )

    def _encoding(self, start: bytes) -> str:
        for signature, what in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise InputError(f"{self.path}: this is {what}")
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        if self.encoding:
            return self.encoding
        # Unmarked UTF-16 shows in the zero half of each ASCII character.
        for zeros, encoding in ((start[1::2], "utf-16-le"), (start[0::2], "utf-16-be")):
            if zeros.count(0) > len(zeros) / 2:
                return encoding
        return "utf-8"


def read_plain(file: TextFile) -> Table:
    """A record per line. Blank lines join the line above, so the records add up to the text."""

    def records() -> Iterator[Record]:
        start, text = 0, ""
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                if text:
                    yield Record(Place(file.path, start), {"text": text})
                start, text = number, line
            elif text:
                text += line
        if text:
            yield Record(Place(file.path, start), {"text": text})

    return Table(["text"], records(), prose=True)


def read_conll(file: TextFile) -> Table:
    """A word a line with its tag in the last field, and a blank line after each sentence."""

    def records() -> Iterator[Record]:
        numbered = ((number, line.split()) for number, line in enumerate(file.lines(), 1))
        for has_words, group in itertools.groupby(numbered, key=lambda line: bool(line[1])):
            lines = [line for line in group if has_words and line[1][0] != "-DOCSTART-"]
            for number, fields in lines:
                if len(fields) < 2:
                    raise Place(file.path, number).error("the word has no tag after it")
            if lines:
                words, tags = zip(*((fields[0], fields[-1]) for _, fields in lines), strict=True)
                place = Place(file.path, lines[0][0])
                yield Record(place, {"tokens": list(words), "tags": list(tags)})

    return Table(["tokens", "tags"], records())
