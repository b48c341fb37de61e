"""Write one HTML page on a run, or on several side by side.

The page shows loss and scores, the stages on their clouds, a step's timeline, traffic and error by
codec, and predicted against measured figures, and says what limits the run and what to change. It
needs no network. A run need not have finished.

examples:
  nebula report runs/first
  nebula report runs/plain runs/compressed --out comparison.html
  nebula report runs/home runs/rented --plan bundles
"""

import argparse
from pathlib import Path

from nebula import console
from nebula.errors import InputError

_HEAD_BYTES = 1024


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="a folder from `nebula train`, or each cloud's folder from `neb-run`",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )
    parser.add_argument(
        "--plan",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="for folders from `neb-run`: the bundles, or their plan.json (repeatable)",
    )


def run(arguments: argparse.Namespace) -> None:
    from nebula.report import gaps, page, runs

    out: Path = arguments.out
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a file in a folder that exists")
    if out.is_file():
        with out.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head and f'content="{page.GENERATOR}'.encode() not in head:
            raise InputError(f"{out} exists and is no report; name another file with --out")
    loaded = runs.load(arguments.runs, arguments.plan)
    text = page.render(loaded)
    # A folder's name need not be UTF-8.
    out.write_bytes(text.encode(errors="replace"))
    for each in loaded:
        for gap in gaps.find(each):
            console.warn(f"{each.name}: {gap}")
    console.say(f"Wrote {out}")
