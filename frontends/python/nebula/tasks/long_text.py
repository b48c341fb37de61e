"""Tokenizes texts of any length in constant memory.

A tokenizer needs some 200 bytes for each character that it is given at once. So it gets a long text
in stretches that overlap, and only the tokens well inside a stretch are kept. Those are the tokens
of the whole text, since none depends on characters that far away.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from nebula.data.columns import Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Token, Tokenizer, Tokens
from nebula.tasks.task import Setup, batches

STRETCH = 1 << 15  # characters
_MARGIN = 1 << 10
_BATCH_STRETCHES = 8  # which the tokenizer shares out among the cores
_BATCH_TEXTS = 128
_WORD = "a"

_Spans = Sequence[tuple[int, int]]


def tokens_of(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[Token]:
    """The tokens of the text that the pieces add up to, without special tokens around them."""
    passed = 0  # the characters before the next stretch
    given = 0  # those of it whose tokens are out already
    for batch in batches(_stretches(pieces), _BATCH_STRETCHES):
        for text, tokens in zip(batch, tokenizer.tokens(batch, special=False), strict=True):
            ids, offsets = _after(given, text, tokens, tokenizer)
            is_last = len(text) < STRETCH
            cut = _last_gap(offsets, STRETCH - 2 * _MARGIN, STRETCH - _MARGIN)
            kept = offsets if is_last else offsets[: _count_ended(offsets, cut)]
            yield from zip(ids, ((passed + a, passed + b) for a, b in kept), strict=False)
            passed += STRETCH - 3 * _MARGIN
            given = cut - (STRETCH - 3 * _MARGIN)


def _stretches(pieces: Iterable[str]) -> Iterator[str]:
    """They overlap by three margins: one before the cut, one to find it in, and one after it."""
    text = ""
    for piece in pieces:
        for start in range(0, len(piece), STRETCH):
            text += piece[start : start + STRETCH]
            while len(text) >= STRETCH:
                yield text[:STRETCH]
                text = text[STRETCH - 3 * _MARGIN :]
    yield text


def _after(given: int, text: str, tokens: Tokens, tokenizer: Tokenizer) -> tuple[list[int], _Spans]:
    """The tokens of text[given:], with what stands before as their context."""
    offsets = tokens.offsets
    if not given:
        return tokens.inputs["input_ids"], offsets
    # In a run of one character, where tokens end depends on where the context starts.
    for skipped in (*range(1, 32), given):
        first = _count_ended(offsets, given)
        if first == len(offsets) or offsets[first][0] >= given:
            break
        (tokens,) = tokenizer.tokens([text[skipped:]], special=False)
        offsets = [(skipped + start, skipped + end) for start, end in tokens.offsets]
    first = _count_ended(offsets, given)
    return tokens.inputs["input_ids"][first:], offsets[first:]


def _count_ended(offsets: _Spans, place: int) -> int:
    return bisect.bisect_right(offsets, place, key=lambda span: span[1])


def _last_gap(offsets: _Spans, least: int, most: int) -> int:
    """The last place in these bounds between two tokens that share no character, or `least`."""
    pairs = itertools.pairwise(reversed(offsets))
    gap = next((left[1] for right, left in pairs if left[1] <= min(most, right[0])), least)
    return max(gap, least)


def beginning(text: str, tokenizer: Tokenizer, length: int) -> Tokens:
    """The text's tokens without special ones: all of them, or more than `length`."""
    size = STRETCH
    while True:
        (tokens,) = tokenizer.tokens([text[:size]], special=False)
        if size >= len(text) or (
            len(tokens) > length and tokens.offsets[length][1] < size - _MARGIN
        ):
            return tokens
        size *= 2


def frame(tokenizer: Tokenizer) -> tuple[Inputs, Inputs]:
    """The special tokens that the tokenizer puts before a text, and those that it puts after."""
    (tokens,) = tokenizer.tokens([_WORD])
    inside = tokens.positions(0)
    before, after = range(inside[0]), range(inside[-1] + 1, len(tokens))
    return tokens.select(before).inputs, tokens.select(after).inputs


def stand_in(text: str) -> str:
    """What to tokenize in the text's place, for `slide`."""
    return text if len(text) <= STRETCH else _WORD


def slide(tokens: Tokens, part: int, text: str, setup: Setup, overlap: int = 0) -> Iterator[Tokens]:
    """Windows of max_length over a text, whose `stand_in` is that part of the tokens."""
    instead = None if len(text) <= STRETCH else tokens_of([text], setup.tokenizer)
    return tokens.windows(part, setup.max_length, overlap, instead)


def windows(rows: Iterable[Row], setup: Setup) -> Iterator[tuple[Row, Inputs]]:
    """Each row's one text in parts of max_length, each with the tokenizer's special tokens.

    A line of plain text may come in pieces, and loses the white space around it.
    """
    short: list[tuple[Row, str]] = []
    for _, group in itertools.groupby(rows, lambda row: row.place if row.prose else object()):
        row, *more = itertools.islice(group, 2)
        if more or len(row.text[0].text()) > STRETCH:
            yield from _short_windows(short, setup)
            short = []
            texts = (piece.text[0].text() for piece in itertools.chain([row], more, group))
            yield from _long_windows(row, _stripped(texts) if row.prose else texts, setup)
            continue
        short.append((row, row.text[0].text().strip() if row.prose else row.text[0].text()))
        if len(short) == _BATCH_TEXTS:
            yield from _short_windows(short, setup)
            short = []
    yield from _short_windows(short, setup)


def _short_windows(texts: Sequence[tuple[Row, str]], setup: Setup) -> Iterator[tuple[Row, Inputs]]:
    encoded: list[Tokens] = setup.tokenizer.tokens([text for _, text in texts]) if texts else []
    for (row, _), tokens in zip(texts, encoded, strict=True):
        if len(tokens) > setup.max_length:
            setup.tally.count(Event.WINDOWED, row.place)
        yield from ((row, window.inputs) for window in tokens.windows(0, setup.max_length))


def _long_windows(row: Row, pieces: Iterable[str], setup: Setup) -> Iterator[tuple[Row, Inputs]]:
    (word,) = setup.tokenizer.tokens([_WORD])
    instead = tokens_of(pieces, setup.tokenizer)
    for number, window in enumerate(word.windows(0, setup.max_length, instead=instead)):
        if number == 1:
            setup.tally.count(Event.WINDOWED, row.place)
        yield row, window.inputs


def _stripped(pieces: Iterator[str]) -> Iterator[str]:
    last = next(pieces).lstrip()
    for piece in pieces:
        if piece.isspace():
            last += piece
        else:
            yield last
            last = piece
    yield last.rstrip()
