"""A typical step, cut out of the clouds' traces: what each device and link did, and when."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from nebula.errors import InputError
from nebula.report.files import parse_object

_TRACE_FILES = ("timeline.json", "trace.json")
_MOST_SPANS_READ = 100_000
_STAGE = re.compile(r"(.*) \((\w+)\)")
_WAYS = ("to", "from")
TRANSFER = "transfer"


@dataclass(frozen=True)
class Span:
    track: str
    kind: str  # a stage's phase, or TRANSFER
    name: str
    start: float  # seconds
    end: float
    figures: Mapping[str, int]


@dataclass(frozen=True)
class Lane:
    """A device, or one direction of a link."""

    name: str
    cloud: str | None  # of a device
    spans: Sequence[Span]  # by their starts
    seconds: float

    def gaps(self) -> Iterator[tuple[float, float]]:
        reached = 0.0
        for span in self.spans:
            if span.start > reached:
                yield reached, span.start
            reached = max(reached, span.end)
        if reached < self.seconds:
            yield reached, self.seconds

    @property
    def busy_share(self) -> float:
        return 1 - sum(end - start for start, end in self.gaps()) / self.seconds


@dataclass(frozen=True)
class Timeline:
    steps: range
    seconds: float
    lanes: Sequence[Lane]
    peers: frozenset[str]  # the clouds to or from which the traces show a message, in any step

    def busy_share(self, cloud: str) -> float | None:
        """Of its busiest device."""
        return max((lane.busy_share for lane in self.lanes if lane.cloud == cloud), default=None)


def read(folders: Mapping[str, Path], period: int, *, shares_clock: bool) -> Timeline | None:
    """Takes the `period` steps between two exchanges whose time is the median."""
    traces = {cloud: spans for cloud, path in folders.items() if (spans := _read_spans(path))}
    ends = {cloud: _step_ends(spans) for cloud, spans in traces.items()}
    if not ends:
        return None
    leader = next(iter(ends.values()))
    shared = set(leader).intersection(*ends.values())
    # A trace may break off in its last step.
    whole = [step for step in shared if step % period == 0 and step - period in shared]
    whole = [step for step in whole if step != max(shared)] or whole
    if not whole:
        return None
    last = sorted(whole, key=lambda step: leader[step] - leader[step - period])[len(whole) // 2]
    origin = leader[last - period]
    # Machines count time from their own starts. Their updates end within about a link's delay.
    shifted = {
        cloud: _cut(
            spans,
            origin if shares_clock else ends[cloud][last - period],
            leader[last] - origin,
        )
        for cloud, spans in traces.items()
    }
    seconds = leader[last] - origin
    tracks = {span.track.partition(" ") for spans in traces.values() for span in spans}
    peers = frozenset(peer for way, _, peer in tracks if way in _WAYS)
    steps = range(last - period + 1, last + 1)
    return Timeline(steps, seconds, list(_lanes(shifted, seconds)), peers)


def _read_spans(folder: Path) -> list[Span]:
    files = [folder / name for name in _TRACE_FILES if (folder / name).is_file()]
    if not files:
        return []
    file = max(files, key=lambda file: file.stat().st_mtime)
    with file.open(errors="replace") as lines:
        return list(islice(_parse(lines, file), _MOST_SPANS_READ))


def _parse(lines: Iterable[str], file: Path) -> Iterator[Span]:
    """neb-run writes an event a line. A profile may be gigabytes, nearly all of it single ops."""
    tracks = {}
    for number, line in enumerate(lines, 1):
        if not line.startswith('{"ph"') or '"cat":"op"' in line:
            continue
        event = parse_object(line.rstrip(",\n"), f"{file}:{number}")
        try:
            if event["ph"] == "M":
                tracks[event["tid"]] = event["args"]["name"]
                continue
            stage = _STAGE.fullmatch(event["name"]) if event["cat"] == "stage" else None
            name, kind = stage.groups() if stage else (event["name"], event["cat"])
            start, end = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
            yield Span(tracks[event["tid"]], kind, name, start, end, event["args"])
        except (KeyError, TypeError):
            raise InputError(f"{file}:{number}: neb-run did not write this event") from None


def _step_ends(spans: Iterable[Span]) -> dict[int, float]:
    ends: dict[int, float] = {}
    for span in spans:
        if span.kind == "update" and "step" in span.figures:
            ends[span.figures["step"]] = max(span.end, ends.get(span.figures["step"], 0))
    return ends


def _cut(spans: Iterable[Span], origin: float, seconds: float) -> list[Span]:
    inside = (span for span in spans if span.end > origin and span.start < origin + seconds)
    return [
        replace(span, start=max(0, span.start - origin), end=min(seconds, span.end - origin))
        for span in sorted(inside, key=lambda span: span.start)
    ]


def _lanes(traces: Mapping[str, Sequence[Span]], seconds: float) -> Iterator[Lane]:
    """Each cloud's devices, and then what it sends, so that two clouds have their link between."""
    devices: dict[str, list[Lane]] = {cloud: [] for cloud in traces}
    links: dict[tuple[str, str], Lane] = {}
    for cloud, spans in traces.items():
        for track in sorted({span.track for span in spans}, key=lambda t: (t[0], len(t), t)):
            own = [span for span in spans if span.track == track]
            way, _, peer = track.partition(" ")
            if way not in _WAYS:
                name = cloud if track == "compute" else f"{cloud}, {track}"
                is_device = own[0].kind != TRANSFER
                devices[cloud].append(Lane(name, cloud if is_device else None, own, seconds))
                continue
            ends = (cloud, peer) if way == "to" else (peer, cloud)
            lane = Lane(" \N{RIGHTWARDS ARROW} ".join(ends), None, own, seconds)
            # A socket's buffer hides the link's time from the sender, and a slowed link's pacing
            # hides it from the receiver. Whichever saw more saw the link.
            links[ends] = max(lane, links.get(ends, lane), key=lambda lane: lane.busy_share)
    order = {cloud: index for index, cloud in enumerate(traces)}
    for cloud in traces:
        yield from devices[cloud]
        for ends, lane in sorted(links.items(), key=lambda item: item[0][0] != cloud):
            if min(ends, key=lambda end: order.get(end, len(order))) == cloud:
                yield lane
