"""The page's tables, as text."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from nebula.console import format_bandwidth, format_bytes, format_duration
from nebula.report import links
from nebula.report.files import is_number
from nebula.report.runs import Run

_UNKNOWN = "\N{EN DASH}"
_STEPS_AVERAGED = 20
_MOST_CLASSES = 12
_MOST_ALTERNATIVES = 12


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # the rest hold numbers


def describe(run: Run) -> dict[str, str]:
    """What was trained, on what, and how."""
    facts = {}
    if models := _each(run.job.get("model")):
        facts["Model"] = "; ".join(map(_model, models))
    files = [Path(f).name for data in _each(run.job.get("data")) for f in data.get("train") or ()]
    if run.plan:
        facts["Data"] = _abridge([*files[:3], f"{run.plan['train_rows']:,} rows"], 4)
    if run.classes:
        facts["Classes"] = _abridge(run.classes, _MOST_CLASSES)
    if run.plan:
        parts = run.plan["micro_batches"]
        facts["Batch"] = (
            f"{run.plan['batch_size']} rows in {parts} micro-batch{'es' if parts > 1 else ''}"
        )
    return facts


def _each(tables: Any) -> list[Mapping[str, Any]]:
    return tables if isinstance(tables, list) else [tables] if tables else []


def _model(model: Mapping[str, Any]) -> str:
    source = Path(model.get("source") or "")
    name = source.name if source.is_absolute() else model.get("source")
    parts = (name, model.get("task") or model.get("loss"), model.get("lora") and "LoRA")
    return ", ".join(filter(None, parts))


def _abridge(texts: Sequence[str], most: int) -> str:
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(map(str, texts[:most])) + rest


def figures(run: Run) -> dict[str, str]:
    last, planned = run.steps[-1]["step"], run.plan.get("steps", 0)
    found = {"Steps": f"{last:,}" + (f" of {planned:,}" if planned > last else "")}
    found["Training time"] = format_duration(sum(step["seconds"] for step in run.steps))
    found["Time a step"] = format_duration(run.step_seconds)
    if run.step_bytes:
        bound = "" if run.has_all_traffic else "at least "
        found["Traffic a step"] = bound + format_bytes(run.step_bytes)
    recent = run.steps[-max(1, min(_STEPS_AVERAGED, len(run.steps) // 5)) :]
    if losses := [step["loss"] for step in recent if is_number(step.get("loss"))]:
        found["Training loss"] = f"{fmean(losses):.4g}"
    return found | {score_title(name): f"{value:.4g}" for name, value in run.scores.items()}


def score_title(name: str) -> str:
    if name.startswith("loss"):
        return f"Evaluation {name}"
    name = name.replace("_", " ").replace("f1", "F1")
    return {"bleu": "BLEU", "chrf": "chrF", "rmse": "RMSE"}.get(name, name[:1].upper() + name[1:])


def side_by_side(runs: Sequence[Run], facts: Callable[[Run], Mapping[str, str]]) -> list[list[str]]:
    """A row for each fact, with its name and what each run has for it."""
    columns = [facts(run) for run in runs]
    keys = dict.fromkeys(key for column in columns for key in column)
    return [[key, *(column.get(key, _UNKNOWN) for column in columns)] for key in keys]


def differences(runs: Sequence[Run]) -> list[list[str]]:
    """The keys to which the runs' jobs give different values."""
    rows = side_by_side(runs, lambda run: dict(_leaves(run.job)))
    return [row for row in rows if len(set(row[1:]) - {_UNKNOWN}) > 1]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """With keys as --set takes them."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {item.get("name") or str(index): item for index, item in enumerate(value)}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else name)
    elif value and key.endswith(".bandwidth"):
        yield key, format_bandwidth(value)
    elif value and key.endswith(".rtt"):
        yield key, format_duration(value)
    elif value is None:
        yield key, "not set"
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def codecs(runs: Sequence[Run]) -> Table:
    named = len(runs) > 1
    rows = []
    for name, stretch in ((run.name, each) for run in runs for each in links.stretches(run)):
        link, errors = stretch.link, stretch.errors
        speed = [_known(link["bandwidth"], format_bandwidth), _known(link["rtt"], format_duration)]
        rows.append(
            [
                *[name] * named,
                stretch.name,
                ", ".join(part for part in speed if part != _UNKNOWN) or "not stated",
                f"{stretch.steps[0]['step']:,}\N{EN DASH}{stretch.steps[-1]['step']:,}",
                *(stretch.codecs[direction] for direction in links.DIRECTIONS),
                *(_known(errors.get(direction), _percent) for direction in links.DIRECTIONS),
                _known(stretch.planned_bytes, format_bytes),
                _known(stretch.measured_bytes, format_bytes),
            ]
        )
    head = ["Link", "Speed", "Steps", "Forward", "Backward", "Error forward", "Error backward"]
    return Table([*["Run"] * named, *head, "Planned", "Sent a step"], rows, 5 + named)


def predictions(run: Run) -> Table:
    plan, rows = run.plan, []

    def add(name: str, predicted: float, measured: float | None, show: Callable[..., str]) -> None:
        off = f"{measured / predicted - 1:+.0%}" if measured is not None and predicted else _UNKNOWN
        rows.append([name, show(predicted), _known(measured, show), off])

    if plan:
        add("Time a step", plan["predicted_seconds_per_step"], run.step_seconds, format_duration)
    if plan.get("links"):
        sent = run.step_bytes if run.has_all_traffic else None
        add("Traffic a step", plan["wire_bytes_per_step"], sent, format_bytes)
    for cloud in plan.get("clouds", ()):
        name, busy = cloud["name"], None
        if run.timeline and (share := run.timeline.busy_share(name)):
            busy = share * run.timeline.seconds / len(run.timeline.steps)
        add(f"Compute in {name}", cloud["busy_seconds_per_step"], busy, format_duration)
    # What is measured is the host's memory, which says nothing of a card's. The plans of every
    # release give a card an `arch`.
    cards = {cloud["name"] for cloud in plan.get("job", {}).get("cloud", ()) if cloud.get("arch")}
    for cloud in plan.get("clouds", ()):
        name = cloud["name"]
        is_known = name in run.clouds and name not in cards
        peak = run.clouds[name].peak_memory_bytes if is_known else None
        add(f"Memory in {name}", cloud["memory_bytes"], peak, format_bytes)
    return Table(["", "Predicted", "Measured", "Difference"], rows)


def alternatives(run: Run) -> Table:
    key = "predicted_seconds_per_step"
    others = sorted(run.plan.get("alternatives", ()), key=lambda other: other[key])
    rows = []
    for other in others[:_MOST_ALTERNATIVES]:
        lack = other["missing_memory_bytes"]
        choice = other["to"] + (f" (lacks {format_bytes(lack)})" if lack else "")
        change = f"{other[key] / run.plan[key] - 1:+.0%}"
        rows.append([other["changes"], choice, format_duration(other[key]), change])
    return Table(["Changes", "To", "Predicted step", "Difference"], rows, 2)


def _known(value: float | None, show: Callable[[float], str]) -> str:
    return _UNKNOWN if value is None else show(value)


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
