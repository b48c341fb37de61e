"""Counts what happened to rows on their way into tensors, so that nothing is lost in silence."""

from collections import Counter
from dataclasses import replace
from enum import Enum
from pathlib import Path

from nebula.data.broken_rows import BrokenRows
from nebula.data.records import Place, quote


class Event(Enum):
    """Each value completes "3 rows ..."."""

    EMPTY = "left out for having no text"
    TRUNCATED = "cut to max_length"
    TARGET_TRUNCATED = "cut to max_target_length"
    QUESTION_TRUNCATED = "with the question cut short"
    WINDOWED = "longer than max_length and split into several"
    NO_LABELS = "left out for having no label within max_length"
    ANSWER_SPLIT = "with an answer that no window holds whole; raise stride or max_length"
    IN_EVALUATION = "left out for being evaluation rows too"
    BROKEN = "left out for being broken"
    UNLABELLED = "left out for being marked as unlabelled"
    UNLABELLED_WORDS = "with words that are marked as unlabelled, which are not learned"
    EMPTY_WORDS = "with words that give no token, whose tags are not learned"
    UNKNOWN_TOKENS = "with text that the tokenizer reads as its unknown token"
    REPLIES_APART = "split into a row for each reply, as the chat template rewrites earlier turns"
    TYPED_MARKS = "with the chat template's own marks in a message, which are taken as plain text"
    REASONING_DROPPED = (
        "with reasoning, or words beside a tool call, left out: "
        "the model's chat template has no place for them. Reasoning is learned if it opens "
        "the content, as <think>...</think>"
    )


class Tally:
    def __init__(self, *, skips_broken: bool = False) -> None:
        self.broken = BrokenRows(skips=skips_broken)  # those that were read, but cannot be used
        self._counts: Counter[Event] = Counter()
        self._first: dict[Event, tuple[Place, str]] = {}
        self._remarks: list[str] = []

    def count(self, event: Event, place: Place, value: str = "") -> None:
        self._counts[event] += 1
        self._first.setdefault(event, (place, value))

    def remark(self, message: str) -> None:
        if message not in self._remarks:
            self._remarks.append(message)

    def counts(self) -> dict[str, int]:
        return {event.name.lower(): count for event, count in self._counts.items()}

    def notes(self) -> list[str]:
        """Names files without their folders, since cached data serves any copy of them."""
        notes = list(self._remarks)
        for event, count in self._counts.items():
            place, value = self._first[event]
            first = str(replace(place, path=Path(place.path.name)))
            first += f": {quote(value)}" if value else ""
            rows = "1 row" if count == 1 else f"{count:,} rows"
            notes.append(f"{rows} {event.value} (first at {first})")
        return notes
