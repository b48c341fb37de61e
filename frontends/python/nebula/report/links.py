"""What each link carried, and with what error, under each of its codecs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from nebula.report.files import is_number
from nebula.report.runs import Run
from nebula.training.records import Record

ERROR_PREFIX = "codec_error."
DIRECTIONS = ("forward", "backward")


@dataclass(frozen=True)
class Stretch:
    """The steps in which a link kept one pair of codecs."""

    link: Record
    steps: Sequence[Record]
    codecs: Record  # by direction
    errors: dict[str, float]  # the mean of the worse sender, where a codec loses anything
    planned_bytes: float | None
    measured_bytes: float | None

    @property
    def name(self) -> str:
        return name_of(self.link)


def name_of(link: Record) -> str:
    return " \N{EN DASH} ".join(link["between"])


def stretches(run: Run) -> Iterator[Stretch]:
    for link in run.plan.get("links", ()):
        phases = [{**link, "from_step": 0}, *link["phases"]]
        ends = [*(phase["from_step"] for phase in phases[1:]), run.steps[-1]["step"] + 1]
        for phase, end in zip(phases, ends, strict=True):
            within = range(phase["from_step"], end)
            if steps := [step for step in run.steps if step["step"] in within]:
                planned = sum(link["bytes_per_step"]) if phase is phases[0] else None
                codecs = {direction: phase[direction] for direction in DIRECTIONS}
                errors = _errors(link, steps)
                yield Stretch(link, steps, codecs, errors, planned, _bytes(run, link, within))


def _errors(link: Record, steps: Sequence[Record]) -> dict[str, float]:
    first, second = (rf"{re.escape(end)}(\.\d+)?" for end in link["between"])
    pattern = re.compile(rf"{ERROR_PREFIX}(\w+)\.({first}\.{second}|{second}\.{first})")
    errors: dict[str, float] = {}
    for key in {key for step in steps for key in step}:
        values = (step[key] for step in steps if is_number(step.get(key)))
        if (match := pattern.fullmatch(key)) and (found := list(values)):
            errors[match[1]] = max(fmean(found), errors.get(match[1], 0))
    return errors


def _bytes(run: Run, link: Record, within: range) -> float | None:
    """A cloud counts all its links together, so this takes an end that has no other."""
    if len(run.plan["links"]) == 1:
        return fmean(step["wire_bytes"] for step in run.steps if step["step"] in within)
    ends = [end for other in run.plan["links"] for end in other["between"]]
    for end in link["between"]:
        if ends.count(end) == 1 and end in run.clouds:
            counts = [s["wire_bytes"] for s in run.clouds[end].steps if s["step"] in within]
            if counts:
                return fmean(counts)
    return None
