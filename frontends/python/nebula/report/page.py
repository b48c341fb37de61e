"""Puts the page together. It loads nothing, and its policy lets only its own scripts run."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from nebula import __version__
from nebula.report import charts, diagnosis, route, tables
from nebula.report.runs import Run

GENERATOR = "nebula report"


def render(runs: Sequence[Run]) -> str:
    scripts = [get_plotlyjs(), _asset("page.js")]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["plotted"] = _plotted
    return environment.from_string(_asset("page.html")).render(
        runs=runs,
        charts=charts,
        diagnosis=diagnosis,
        route=route,
        tables=tables,
        generator=f"{GENERATOR} {__version__}",
        style=Markup(_asset("page.css")),
        scripts=[Markup(script) for script in scripts],
        script_hashes=" ".join(map(_hash, scripts)),
    )


def _asset(name: str) -> str:
    return (resources.files("nebula.report") / "assets" / name).read_text(encoding="utf-8")


def _plotted(chart: charts.Chart) -> Any:
    return json.loads(chart.figure.to_json())


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
