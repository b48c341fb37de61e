"""Counts what happened to rows on their way into tensors, so that nothing is lost in silence."""

from collections import Counter
from dataclasses import replace
from enum import Enum
from pathlib import Path

from nebula.data.records import Place


class Event(Enum):
    """Each value completes "3 rows ..."."""

    EMPTY = "left out for having no text"
    TRUNCATED = "cut to max_length"
    TARGET_TRUNCATED = "cut to max_target_length"
    QUESTION_TRUNCATED = "with the question cut short"
    WINDOWED = "longer than max_length and split into several"
    NO_LABELS = "left out for having no label within max_length"


class Tally:
    def __init__(self) -> None:
        self._counts: Counter[Event] = Counter()
        self._first: dict[Event, Place] = {}
        self._remarks: list[str] = []

    def count(self, event: Event, place: Place) -> None:
        self._counts[event] += 1
        self._first.setdefault(event, place)

    def remark(self, message: str) -> None:
        self._remarks.append(message)

    def counts(self) -> dict[str, int]:
        return {event.name.lower(): count for event, count in self._counts.items()}

    def notes(self) -> list[str]:
        """Names files without their folders, because a manifest goes to other clouds."""
        notes = list(self._remarks)
        for event, count in self._counts.items():
            first = replace(self._first[event], path=Path(self._first[event].path.name))
            rows = "1 row" if count == 1 else f"{count:,} rows"
            notes.append(f"{rows} {event.value} (first at {first})")
        return notes
