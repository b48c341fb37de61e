"""Finds the text that a tokenizer turns into its unknown token, which the model never sees."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula.data.records import SURROGATE, Cell, quote, texts_in
from nebula.data.text_files import pieces
from nebula.data.tokenizer import Tokenizer

# WordPiece gives up on a longer word, whatever its letters.
_LONG_WORD = re.compile(r"(?<!\S)\S{101}")


@dataclass
class _Loss:
    """Of one column of one file, in characters other than spaces."""

    read: int = 0
    lost: int = 0
    first: tuple[Cell, str] | None = None


class UnknownTokens:
    def __init__(self, tokenizer: Tokenizer, *, target: bool = False) -> None:
        """A translator may have another vocabulary for its `target` texts."""
        self._keyword = "text_target" if target else "text"
        self._hf = tokenizer.hf
        self._tried: set[str] = set()
        self._unknown: set[str] = set()
        self._losses: dict[tuple[Path, str], _Loss] = {}

    def find(self, cell: Cell) -> str | None:
        """The first stretch of the cell's text that is lost, if any is."""
        if self._hf.unk_token_id is None:
            return None
        loss = self._losses.setdefault((cell.place.path, cell.column), _Loss())
        first = None
        for piece in pieces(SURROGATE.sub("", " ".join(texts_in(cell.value)))):
            loss.read += _weight(piece)
            for stretch in self._lost(piece):
                loss.lost += _weight(stretch)
                first = first or stretch
        if first and not loss.first:
            loss.first = cell, first
        return first

    def check(self) -> None:
        """Refuses a column of which most is lost."""
        for loss in self._losses.values():
            if loss.first and 2 * loss.lost > loss.read:
                cell, stretch = loss.first
                raise cell.error(
                    f"holds {quote(stretch)}, which the model's tokenizer reads as the unknown "
                    f"token {self._hf.unk_token}. That loses {loss.lost / loss.read:.0%} of this "
                    "column; choose a model that knows its characters, such as a multilingual one"
                )

    def _lost(self, text: str) -> list[str]:
        """Trying each character once spares most texts a second pass through the tokenizer."""
        characters = set(text)
        for character in characters - self._tried:
            self._tried.add(character)
            # Twice, since a tokenizer may know it only at the start of a word.
            if self._hf.unk_token_id in self._encode(character * 2)["input_ids"]:
                self._unknown.add(character)
        if characters.isdisjoint(self._unknown) and not _LONG_WORD.search(text):
            return []
        if not self._hf.is_fast:  # it cannot say which characters a token stands for
            return [character for character in text if character in self._unknown]
        (encoding,) = self._encode(text).encodings
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        found = (text[a:b].strip() for token, (a, b) in tokens if token == self._hf.unk_token_id)
        # Some corpora spell the token out, and GPT-2 uses it as its end token too.
        return [stretch for stretch in found if stretch not in ("", self._hf.unk_token)]

    def _encode(self, text: str) -> Any:
        return self._hf(**{self._keyword: text}, add_special_tokens=False, verbose=False)


def _weight(text: str) -> int:
    return sum(map(len, text.split()))
