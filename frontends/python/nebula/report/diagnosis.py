"""Says what limits a run, and what to change."""

from dataclasses import dataclass

from nebula.console import format_bandwidth, format_duration
from nebula.report import gaps, links
from nebula.report.runs import Run
from nebula.training.records import Record

# A pipeline fills and drains in every step, so even what limits it is never busy throughout.
_LIMITING_SHARE = 0.6
_WORTHWHILE_GAIN = 0.05
_FAR_OFF_PLAN = 1.3
_HARMFUL_ERROR = 0.25  # where neb-run warns
_SECONDS = "predicted_seconds_per_step"
# The plan's other alternatives may be faster only because they leave a cloud without work.
_CHANGES = {
    "codecs": "the codecs {}",
    "schedule": 'plan.schedule = "{}"',
    "cut": "a cut that starts {}",
    "strategy": "{}",
    "fewer clouds": "{} alone",
}


@dataclass(frozen=True)
class Load:
    """The share of a step in which a device, or a direction of a link, is at work."""

    name: str
    share: float
    is_measured: bool
    link: Record | None = None


@dataclass(frozen=True)
class Diagnosis:
    limit: str
    advice: str


def loads(run: Run) -> list[Load]:
    """Without a trace, the plan's work and the job's bandwidths stand against the measured step."""
    plan, found = run.plan, []
    if run.timeline:
        arrows = {name: link for link in plan.get("links", ()) for name in _arrows(link)}
        return [
            Load(
                lane.name, lane.busy_share, True, None if lane.cloud else arrows.get(lane.name, {})
            )
            for lane in run.timeline.lanes
        ]
    for cloud in plan.get("clouds", ()):
        share = min(1, cloud["busy_seconds_per_step"] / run.step_seconds)
        found.append(Load(cloud["name"], share, False))
    for link in (link for link in plan.get("links", ()) if link["bandwidth"]):
        scale = run.step_bytes / max(1, plan["wire_bytes_per_step"])
        for name, planned in zip(_arrows(link), link["bytes_per_step"], strict=True):
            seconds = 8 * planned * scale / link["bandwidth"]
            found.append(Load(name, min(1, seconds / run.step_seconds), False, link))
    return found


def _arrows(link: Record) -> list[str]:
    return [" \N{RIGHTWARDS ARROW} ".join(link["between"][::way]) for way in (1, -1)]


def diagnose(run: Run) -> Diagnosis:
    if missing := gaps.find(run):
        return Diagnosis("What limits this run cannot be told.", " ".join([*missing, *_harm(run)]))
    found = loads(run)
    if not found:
        return Diagnosis(
            "What limits this run cannot be told from its metrics alone.",
            "No trace shows a whole step. Name its plan with --plan bundles/plan.json.",
        )
    top = max(found, key=lambda load: load.share)
    if top.share >= _LIMITING_SHARE:
        diagnosis = _device_bound(run, top) if top.link is None else _link_bound(run, top)
    elif not top.is_measured and _off_plan(run):
        diagnosis = Diagnosis("A device or a link is slower than the plan assumed.", "")
    else:
        diagnosis = _waiting(run, top)
    sentences = [*_off_plan(run), diagnosis.advice, *_harm(run)]
    basis = "" if top.is_measured else " No trace shows a whole step, so this rests on the plan."
    return Diagnosis(diagnosis.limit + basis, " ".join(filter(None, sentences)))


def _busy(load: Load) -> str:
    return f"{'' if load.is_measured else 'an estimated '}{load.share:.0%} of a step"


def _link_bound(run: Run, load: Load) -> Diagnosis:
    link = load.link or {}
    speed = f" at {format_bandwidth(link['bandwidth'])}" if link.get("bandwidth") else ""
    if not link:
        usual = "Send less, with a stronger codec, or find a faster network."
    elif run.plan.get("strategy") == "data":
        usual = f"Exchange less often: raise train.sync_every from {run.sync_every}."
    elif link.get("adapts"):
        usual = "Its codecs adapt, and codecs.jsonl shows how far; beyond that, find a faster link."
    elif not link["bandwidth"]:
        usual = "Give the link its bandwidth in the job, so that the planner compresses for it."
    elif not any(link[direction].startswith("int") for direction in links.DIRECTIONS):
        usual = (
            f"Its codecs are {link['forward']} and {link['backward']}: set the link's forward and "
            'backward to "auto", and the planner compresses until the link is hidden.'
        )
    else:
        usual = "Send less, with a stronger codec or model.low_rank_split, or find a faster link."
    return Diagnosis(
        f"The link limits this run: {load.name} is sending for {_busy(load)}{speed}.",
        _advise(run, usual),
    )


def _device_bound(run: Run, load: Load) -> Diagnosis:
    devices = [other for other in loads(run) if other.link is None]
    idlest = min(devices, key=lambda other: other.share)
    limit = f"Compute limits this run: {load.name} is busy for {_busy(load)}"
    if idlest.share < _LIMITING_SHARE * load.share:
        return Diagnosis(
            f"{limit}, and {idlest.name} for only {idlest.share:.0%}.",
            _advise(
                run,
                f"Even the work out: give {load.name} more threads or a faster device, or fewer "
                "layers with partition.cuts.",
            ),
        )
    usual = (
        "More threads or a faster device would help, as would less work: a shorter "
        "data.max_length, or fewer weights to train (model.freeze, model.lora)."
    )
    return Diagnosis(f"{limit}.", _advise(run, usual))


def _off_plan(run: Run) -> list[str]:
    """This comes first, since the planner's other advice rests on the same wrong figures."""
    if not run.plan or run.step_seconds <= _FAR_OFF_PLAN * run.plan[_SECONDS]:
        return []
    return [
        f"A step takes {format_duration(run.step_seconds)}, not the predicted "
        f"{format_duration(run.plan[_SECONDS])}: run nebula probe, and give its file as "
        "plan.measured."
    ]


def _waiting(run: Run, busiest: Load) -> Diagnosis:
    delay = max((link["rtt"] or 0 for link in run.plan.get("links", ())), default=0)
    cause = f", with round trips of {format_duration(delay)}" if delay else ""
    key = "train.sync_every" if run.plan.get("strategy") == "data" else "train.batch_size"
    return Diagnosis(
        f"Waiting limits this run{cause}: even {busiest.name} is at work for only "
        f"{_busy(busiest)}.",
        _advise(run, f"A larger {key} puts more work between the waits."),
    )


def _advise(run: Run, usual: str) -> str:
    """Fewer clouds are a last resort, since a job has its reasons for listing them."""
    faster = [
        other
        for other in run.plan.get("alternatives", ())
        if other["changes"] in _CHANGES
        and not other["missing_memory_bytes"]
        and _gain(run, other) >= _WORTHWHILE_GAIN
    ]
    fewer = [other for other in faster if other["changes"] == "fewer clouds"]
    others = [other for other in faster if other not in fewer]
    sentences = [_suggest(run, others) if others else usual]
    return " ".join([*sentences, _suggest(run, fewer)] if fewer else sentences)


def _gain(run: Run, other: Record) -> float:
    return 1 - other[_SECONDS] / run.plan[_SECONDS]


def _suggest(run: Run, faster: list[Record]) -> str:
    """Of those about as good as the best, the first: the plan lists milder codecs first."""
    most = max(_gain(run, other) for other in faster)
    best = next(other for other in faster if _gain(run, other) > most - _WORTHWHILE_GAIN / 2)
    change = _CHANGES[best["changes"]].format(best["to"])
    return f"With {change}, the planner predicts a step {_gain(run, best):.0%} shorter."


def _harm(run: Run) -> list[str]:
    harms = [
        (error, stretch.codecs[direction], direction)
        for stretch in links.stretches(run)
        for direction, error in stretch.errors.items()
        if error > _HARMFUL_ERROR and direction in stretch.codecs
    ]
    return [
        f"The {direction} codec {codec} has an error of {error:.0%}; compare the scores with a "
        "run that uses a milder one."
        for error, codec, direction in sorted(harms)[-1:]
    ]
