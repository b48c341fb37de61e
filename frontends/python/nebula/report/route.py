"""The picture of a run's stages: a row for each cloud, and a column for each segment."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nebula.console import format_duration
from nebula.report.runs import Run
from nebula.training.records import Record

_RIGHTS = {"owner": "owns the data", "shared": "may hold the data"}
_PHASES = ("forward", "input_gradient", "weight_gradient")


@dataclass(frozen=True)
class Cloud:
    name: str
    facts: list[str]


@dataclass(frozen=True)
class Segment:
    column: int
    row: int
    title: str
    start: str
    stages: list[tuple[str, str]]  # each one's phase, and its time in a step if that is known


@dataclass(frozen=True)
class Crossing:
    """Between the segments in `column` and the next."""

    column: int
    source_row: int
    target_row: int
    forward: str
    backward: str


@dataclass(frozen=True)
class Route:
    clouds: list[Cloud]
    segments: list[Segment]
    crossings: list[Crossing]

    @property
    def columns(self) -> int:
        return 1 + max(segment.column for segment in self.segments)


def draw(run: Run) -> Route | None:
    if not run.plan:
        return None
    clouds = [_cloud(cloud) for cloud in run.plan["clouds"]]
    if "models" in run.plan:
        return _of_models(run, clouds)
    if not run.plan["route"]:
        whole = [
            Segment(0, row, "The whole model", "on this cloud's data", _stages(run, cloud.name))
            for row, cloud in enumerate(clouds)
        ]
        return Route(clouds, whole, [])
    names = [cloud.name for cloud in clouds]
    segments: list[Segment] = []
    crossings = []
    for index, segment in enumerate(run.plan["route"]):
        # Only the further devices of a cloud have a dot in their names.
        site, _, device = segment["cloud"].partition(".")
        title = f"Segment {index}" + (f", device {device}" if device else "")
        weight = segment["first_weight"]
        start = f"from {weight}" if weight else "no weights" if index else "from the inputs"
        row = names.index(site)
        if segments:
            before = segments[-1].row
            codecs = _codecs(run.plan, {names[before], site})
            crossings.append(Crossing(index - 1, before, row, *codecs))
        segments.append(Segment(index, row, title, start, _stages(run, site, index)))
    return Route(clouds, segments, crossings)


def _of_models(run: Run, clouds: list[Cloud]) -> Route:
    """A model stands to the right of those that it reads, and of the earlier ones in its cloud."""
    names = [cloud.name for cloud in clouds]
    models = {model["name"]: model for model in run.plan["models"]}
    placed: dict[str, Segment] = {}
    crossings = []
    for name, model in models.items():
        row = names.index(model["cloud"])
        before = [s for s in placed.values() if s.row == row or s.title in model["from"]]
        column = max((segment.column + 1 for segment in before), default=0)
        for source in (segment for segment in before if segment.title in model["from"]):
            forward, backward = _codecs(run.plan, {names[source.row], model["cloud"]})
            backward = backward if models[source.title]["gets_gradient"] else "no gradient"
            crossings.append(Crossing(column - 1, source.row, row, forward, backward))
        reads = ", ".join(filter(None, [model["data"] and f"data {model['data']}", *model["from"]]))
        is_alone = sum(other["cloud"] == model["cloud"] for other in models.values()) == 1
        stages = _stages(run, model["cloud"]) if is_alone else []
        placed[name] = Segment(column, row, name, f"reads {reads}", stages)
    return Route(clouds, list(placed.values()), crossings)


def _cloud(cloud: Record) -> Cloud:
    hardware = [cloud["device"]]
    counts = {
        "thread": cloud["threads"],
        "device": len(cloud["devices"]) if len(cloud["devices"]) > 1 else None,
        "replica": cloud["replicas"] if cloud["replicas"] > 1 else None,
    }
    hardware += [f"{n} {noun}{'s' if n > 1 else ''}" for noun, n in counts.items() if n]
    weights = f"trains {_count(cloud['trained']['values'])} parameters"
    if frozen := cloud["frozen"]["values"]:
        weights += f", {_count(frozen)} frozen"
    facts = [", ".join(hardware), weights, _RIGHTS.get(cloud["data"]), *_learned(cloud)]
    return Cloud(cloud["name"], list(filter(None, facts)))


def _learned(cloud: Record) -> Iterator[str]:
    revealed = sorted({name for tensor in cloud["receives"] for name in tensor["reveals"]})
    if revealed and cloud["data"] != "owner":
        yield f"sees {', '.join(revealed)}"
    # The plans of release 0.1 do not say what a cloud learns.
    if "learns" not in cloud and cloud["data"] == "none":
        yield "could rebuild the data from what it receives"
    for exposure in cloud.get("learns", ()):
        if exposure["from"] and not exposure["is_shared"]:
            data = f"data {exposure['data']}" if exposure["data"] else "the data"
            yield f"could rebuild {data} from {', '.join(exposure['from'])}"


def _count(number: int) -> str:
    for unit, size in (("billion", 1e9), ("million", 1e6)):
        if number >= size:
            return f"{number / size:.1f} {unit}"
    return f"{number:,}"


def _codecs(plan: Record, ends: set[str]) -> tuple[str, str]:
    link = next((link for link in plan["links"] if set(link["between"]) == ends), None)
    return (link["forward"], link["backward"]) if link else ("", "")


def _stages(run: Run, cloud: str, segment: int | None = None) -> list[tuple[str, str]]:
    if not run.timeline:
        return []
    most = Counter[str]()
    for lane in (lane for lane in run.timeline.lanes if lane.cloud == cloud):
        seconds: dict[str, float] = {}
        for span in lane.spans:
            if segment is None or span.name == f"{span.kind}.{segment}":
                seconds[span.kind] = seconds.get(span.kind, 0) + span.end - span.start
        most |= Counter(seconds)
    steps = len(run.timeline.steps)
    return [(phase, format_duration(most[phase] / steps)) for phase in _PHASES if phase in most]
