"""The outcome of one check."""

from dataclasses import dataclass
from enum import Enum


class Verdict(Enum):
    OK = "ok"
    ABSENT = "absent"  # and nothing needs it
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    subject: str
    text: str


def lacking(subject: str, text: str, *, is_needed: bool) -> Finding:
    return Finding(Verdict.FAILED if is_needed else Verdict.ABSENT, subject, text)
