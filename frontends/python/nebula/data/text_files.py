"""Decodes text files, and reads the two formats that are no more than lines."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nebula.data.broken_rows import BrokenRows
from nebula.data.records import SURROGATE, Place, Record, Table
from nebula.errors import InputError

# A tokenizer takes some 200 bytes of memory for each character that it is given at once.
PIECE_CHARACTERS = 1 << 16
_UP_TO_LAST_GAP = re.compile(r".*\S(?=\s)", re.DOTALL)
# As in `# sent_id = 4` and `# id 7f3a`. The word "#" has no such name after it.
_CONLL_COMMENT = re.compile(r"# \w[\w. -]* =|# id ")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip archive; end a workbook's name with .xlsx, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as .xlsx or CSV UTF-8",
    b"PAR1\x15": "a Parquet file; end its name with .parquet",
    b"version https://git-lfs": "a Git LFS pointer; fetch the data with `git lfs pull`",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None  # the job's; for files that are not marked as Unicode

    def lines(self, limit: int = -1) -> Iterator[str]:
        """Every line, ending in a line feed whichever line end the file has.

        A line of more than `limit` characters comes in several parts.
        """
        with self.open() as stream:
            number = 1
            while line := stream.readline(limit):
                if not line.isascii():
                    self.check_decoded(line, number)
                    # Files that were joined keep each part's mark.
                    line = line.removeprefix("\ufeff")
                yield line
                number += line.endswith("\n")

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        """Bytes that do not decode come through as surrogates, for `check_decoded` to place."""
        try:
            with self.path.open("rb") as file:
                raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                start = raw.peek(64)
                self._check_format(start)
                # JSON's rule for telling UTF-8, -16 and -32 apart holds for any text.
                unicode = json.detect_encoding(start)
                encoding = (self.encoding or unicode) if unicode == "utf-8" else unicode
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

    def _check_format(self, start: bytes) -> None:
        for signature, what in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise InputError(f"{self.path}: this is {what}")


def pieces(text: str) -> Iterator[str]:
    """Parts of bounded length that add up to the text. Each ends with a word, if it can."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        words = _UP_TO_LAST_GAP.match(text, start, start + PIECE_CHARACTERS)
        end = words.end() if words else start + PIECE_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


def read_plain(file: TextFile) -> Table:
    """A record per line. Blank lines join the line above, so the records add up to the text.

    A very long line gives several records with the same place.
    """

    def records() -> Iterator[Record]:
        place, text, number = None, "", 1
        for part in file.lines(PIECE_CHARACTERS):
            if part.strip() and (not place or place.number < number):
                if place:
                    yield Record(place, {"text": text})
                place, text = Place(file.path, number), ""
            if place:
                *whole, text = pieces(text + part)
                yield from (Record(place, {"text": piece}) for piece in whole)
            number += part.endswith("\n")
        if place:
            yield Record(place, {"text": text})

    return Table(["text"], records(), prose=True)


def read_conll(file: TextFile, broken: BrokenRows) -> Table:
    """A word a line with its tag in the last field, and a blank line after each sentence."""

    def records() -> Iterator[Record]:
        numbered = (
            (number, line.split())
            for number, line in enumerate(file.lines(), 1)
            if not _CONLL_COMMENT.match(line)
        )
        for has_words, group in itertools.groupby(numbered, key=lambda line: bool(line[1])):
            lines = [line for line in group if has_words and line[1][0] != "-DOCSTART-"]
            if bare := [number for number, fields in lines if len(fields) < 2]:
                broken.meet(Place(file.path, bare[0]), "the word has no tag after it")
            elif lines:
                words, tags = zip(*((fields[0], fields[-1]) for _, fields in lines), strict=True)
                place = Place(file.path, lines[0][0])
                yield Record(place, {"tokens": list(words), "tags": list(tags)})

    return Table(["tokens", "tags"], records())
