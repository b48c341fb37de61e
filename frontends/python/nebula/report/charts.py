"""The page's charts, as Plotly figures."""

import html
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from statistics import fmean
from typing import Any

import plotly.graph_objects as go

from nebula.console import format_bytes, format_duration
from nebula.report import links, tables
from nebula.report.files import is_number
from nebula.report.runs import Run
from nebula.report.timeline import TRANSFER, Span, Timeline

# After Okabe and Ito, whose colours stay apart for colour-blind readers.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")
KIND_COLORS = {
    "forward": "#0072b2",
    "input_gradient": "#d55e00",
    "weight_gradient": "#f0b44c",
    "norm": "#b3a0d1",
    "update": "#6b4c9a",
    "evaluation": "#cc79a7",
    TRANSFER: "#009e73",
    "waiting": "#e9ecef",
}
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash")
_INK, _FAINT_INK, _GRID = "#1c2430", "#5c6775", "#eceff2"
_NO_FRACTIONS = ("loss", "perplexity", "rmse", "bleu", "chrf")
_MOST_POINTS = 1000
_MOST_BARS_IN_LANE = 2000
_POINTS_AFTER_SMOOTHING = 12

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    figure: go.Figure


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


def learning(runs: Sequence[Run]) -> list[Chart]:
    """Runs that differ in speed are compared by the clock too."""
    charts = [_loss(runs, by_time=False)]
    if len(runs) > 1:
        charts.append(_loss(runs, by_time=True))
    if any(run.keys("loss.") for run in runs):
        charts.append(_keyed(runs, "loss.", "Loss of each model", smooths=True))
    return _filled([*charts, *_scores(runs)])


def optimizer(runs: Sequence[Run]) -> list[Chart]:
    rate = _metric(runs, "learning_rate", "Learning rate", exponentformat="none")
    return _filled([rate, _metric(runs, "gradient_norm", "Gradient norm, before clipping")])


def traffic(runs: Sequence[Run]) -> list[Chart]:
    if not any(run.step_bytes for run in runs):
        return []
    which = "all links" if all(run.has_all_traffic for run in runs) else "the links that are known"
    sent = _metric(runs, "wire_bytes", f"Bytes a step, on {which}", ticksuffix="B")
    sent.figure.update_yaxes(exponentformat="SI", hoverformat=".3s", minexponent=0)
    errors = _keyed(runs, links.ERROR_PREFIX, "Codec error, relative to the tensor's length")
    errors.figure.update_yaxes(tickformat=".2~%", hoverformat=".3~%", rangemode="tozero")
    return _filled([sent, errors])


def step_time(runs: Sequence[Run]) -> Chart:
    chart = _metric(runs, "seconds", "Seconds a step; the prediction is dashed")
    for index, run in enumerate(runs):
        if predicted := run.plan.get("predicted_seconds_per_step"):
            ends = [(step["step"], predicted) for step in (run.steps[0], run.steps[-1])]
            _line(chart.figure, ends, f"{run.name}, predicted", color_of(index), dash="dash")
    return chart


def timeline(found: Timeline) -> Chart:
    scale, unit = (1000, "ms") if found.seconds < 2 else (1, "s")
    bars: dict[str, list[tuple[int, float, float, str]]] = {kind: [] for kind in KIND_COLORS}
    for row, lane in enumerate(found.lanes):
        for span in lane.spans[-_MOST_BARS_IN_LANE:]:
            bars.setdefault(span.kind, []).append((row, span.start, span.end, _tell(span)))
        for start, end in list(lane.gaps())[-_MOST_BARS_IN_LANE:]:
            bars["waiting"].append((row, start, end, f"waiting<br>{format_duration(end - start)}"))
    figure = _figure("")
    for kind, spans in ((kind, spans) for kind, spans in bars.items() if spans):
        figure.add_bar(
            name=_plain(kind.replace("_", " ")),
            orientation="h",
            y=[row for row, *_ in spans],
            base=[start * scale for _, start, _, _ in spans],
            x=[(end - start) * scale for _, start, end, _ in spans],
            width=[0.72 if found.lanes[row].cloud else 0.42 for row, *_ in spans],
            hovertext=[text for *_, text in spans],
            hoverinfo="text",
            marker={"color": KIND_COLORS.get(kind, _FAINT_INK), "line": _seam(kind, len(spans))},
        )
    for row, lane in enumerate(found.lanes):
        place = {"x": 1, "xref": "paper", "xanchor": "left", "xshift": 8, "y": row}
        figure.add_annotation(text=f"{lane.busy_share:.0%} busy", showarrow=False, **place)
    names = [_plain(lane.name) for lane in found.lanes]
    figure.update_layout(barmode="overlay", hovermode="closest", showlegend=True)
    figure.update_layout(height=70 + 38 * len(names), margin={"r": 80, "b": 28})
    figure.update_xaxes(range=[0, found.seconds * scale], ticksuffix=f" {unit}")
    figure.update_yaxes(tickvals=list(range(len(names))), ticktext=names, ticklabelstandoff=8)
    figure.update_yaxes(range=[len(names) - 0.5, -0.5], fixedrange=True, showgrid=False)
    first, last = found.steps[0], found.steps[-1]
    return Chart(f"Step {last:,}" if first == last else f"Steps {first:,} to {last:,}", figure)


def _seam(kind: str, count: int) -> dict[str, Any]:
    """Parts neighbouring bars, unless there are so many that the seams would cover them."""
    return {"color": "white", "width": 0.5 if kind != "waiting" and count < 400 else 0}


def _tell(span: Span) -> str:
    parts = [_plain(span.name), format_duration(span.end - span.start)]
    if "bytes" in span.figures:
        parts[0] = format_bytes(span.figures["bytes"])
    elif span.kind not in ("norm", "update") and "micro_batch" in span.figures:
        parts[0] += f", micro-batch {_plain(str(span.figures['micro_batch']))}"
    return "<br>".join(parts)


def _loss(runs: Sequence[Run], *, by_time: bool) -> Chart:
    figure = _figure("seconds of training" if by_time else "step")
    for index, run in enumerate(runs):
        numbers = [step["step"] for step in run.steps]
        clock = accumulate(step["seconds"] for step in run.steps)
        place = dict(zip(numbers, clock if by_time else numbers, strict=True))
        points = [(place[step], loss) for step, loss in _series(run, "loss")]
        color = color_of(index)
        _line(figure, _thinned(points), run.name, color, width=1, opacity=0.22, hoverinfo="skip")
        _line(figure, _thinned(_smoothed(points)), run.name, color)
        scored = [(place[s], loss) for s, loss in run.score_series.get("loss", ()) if s in place]
        marker = {"size": 8, "color": "white", "line": {"color": color, "width": 2}}
        _line(figure, scored, f"{run.name}, evaluation", color, mode="markers", marker=marker)
    is_scored = any("loss" in run.score_series for run in runs)
    title = "Loss by the clock" if by_time else "Loss, smoothed"
    return Chart(title + "; circles are evaluations" * (is_scored and not by_time), figure)


def _scores(runs: Sequence[Run]) -> Iterator[Chart]:
    """A chart for each score that has a curve. One run's fractions share theirs."""
    shared = _figure("step").update_layout(showlegend=True)
    for name in dict.fromkeys(name for run in runs for name in run.score_series):
        curves = [run.score_series.get(name, ()) for run in runs]
        if name == "loss" or max(map(len, curves)) < 2:
            continue
        title = tables.score_title(name)
        if len(runs) == 1 and not name.startswith(_NO_FRACTIONS):
            _line(shared, curves[0], title, color_of(len(shared.data)), mode="lines+markers")
            continue
        figure = _figure("step")
        for index, (run, points) in enumerate(zip(runs, curves, strict=True)):
            _line(figure, points, run.name, color_of(index), mode="lines+markers")
        yield Chart(title, figure)
    yield Chart("Scores", shared)


def _metric(runs: Sequence[Run], key: str, title: str, **axis: Any) -> Chart:
    figure = _figure("step")
    for index, run in enumerate(runs):
        _line(figure, _thinned(_series(run, key)), run.name, color_of(index), width=1.5)
    figure.update_yaxes(rangemode="tozero", **axis)
    return Chart(title, figure)


def _keyed(runs: Sequence[Run], prefix: str, title: str, *, smooths: bool = False) -> Chart:
    """A line for each key with this prefix. Colour tells runs apart, if there are several."""
    figure = _figure("step")
    for index, run in enumerate(runs):
        for number, (key, dash) in enumerate(zip(run.keys(prefix), cycle(_DASHES))):
            name, points = key.removeprefix(prefix), _series(run, key)
            if prefix == links.ERROR_PREFIX:
                name = name.replace(".", ", ", 1).replace(".", " \N{RIGHTWARDS ARROW} ", 1)
            points = _thinned(_smoothed(points) if smooths else points)
            if len(runs) > 1:
                _line(figure, points, f"{run.name}: {name}", color_of(index), dash, width=1.5)
            else:
                _line(figure, points, name, color_of(number), width=1.5)
    figure.update_layout(showlegend=len(figure.data) <= 4 or len(runs) == 1)
    return Chart(title, figure)


def _series(run: Run, key: str) -> Points:
    return [(step["step"], step[key]) for step in run.steps if is_number(step.get(key))]


def _smoothed(points: Points) -> Points:
    """The mean round each point, which unlike a running average does not lag."""
    reach = len(points) // (2 * _POINTS_AFTER_SMOOTHING)
    sums = [0, *accumulate(value for _, value in points)]
    smooth = []
    for index, (place, _) in enumerate(points):
        start, end = max(0, index - reach), min(len(points), index + reach + 1)
        smooth.append((place, (sums[end] - sums[start]) / (end - start)))
    return smooth


def _thinned(points: Points) -> Points:
    """Keeps the page small however long the run. Each point is then the mean of several steps."""
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _line(
    figure: go.Figure,
    points: Points,
    name: str,
    color: str,
    dash: str = "solid",
    width: float = 2,
    **options: Any,
) -> None:
    if points:
        figure.add_scatter(
            x=[place for place, _ in points],
            y=[float(f"{value:.6g}") for _, value in points],
            name=_plain(name),
            line={"color": color, "dash": dash, "width": width},
            **{"mode": "lines" if len(points) > 1 else "markers", **options},
        )


def _figure(across: str) -> go.Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True}
    layout = {
        "template": "none",
        "height": 250,
        "margin": {"l": 44, "r": 12, "t": 8, "b": 40},
        "font": {"family": "Inter, system-ui, sans-serif", "size": 12, "color": _FAINT_INK},
        "xaxis": {
            **axis,
            "title": {"text": across, "standoff": 6, "font": {"size": 12}},
            "showgrid": False,
        },
        "yaxis": {**axis, "hoverformat": ".4~g", "ticklabelstandoff": 4},
        "showlegend": False,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "x unified",
        "hoverlabel": {"bgcolor": "white", "font": {"color": _INK}, "namelength": -1},
    }
    return go.Figure(layout=layout)


def _filled(charts: Iterable[Chart]) -> list[Chart]:
    return [chart for chart in charts if chart.figure.data]


def _plain(text: str) -> str:
    """Plotly takes some tags in its labels for markup."""
    return html.escape(text, quote=False)
