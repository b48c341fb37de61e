"""What the recipes' commands share: runs that resume and are kept, samples, tables and plots."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from nebula import cache, console, tools
from nebula.errors import InputError, NebulaError, Stopped, from_status

# For `--set`, such as {"train.steps": 3, "data.train": Path(...)}. None removes a key.
Settings = Mapping[str, object]
Record = dict[str, Any]


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"tools/dev bench recipe {name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    data = os.environ.get("NEBULA_DATA_DIR") or None
    parser.add_argument(
        "--data",
        type=Path,
        default=data,
        required=not data,
        metavar="DIR",
        help="the folder of the data sets; by default NEBULA_DATA_DIR",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs", name), metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="changes every run's job"
    )
    return parser


def run_command(main: Callable[[], None]) -> NoReturn:
    """Ends as `nebula` would: with a message, and status 2 for bad input or 75 for a stop."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (Stopped, KeyboardInterrupt):
        console.say("Stopped. The same command resumes, and keeps the finished runs.")
        sys.exit(Stopped.status)
    except NebulaError as failure:
        console.error(str(failure))
        sys.exit(failure.status)
    except OSError as failure:
        console.error(str(failure))
        sys.exit(NebulaError.status)
    sys.exit()


def nebula(*arguments: str | Path) -> str:
    """Runs a `nebula` command and returns its stdout. Its progress goes to our stderr."""
    command = [tools.find("nebula"), *arguments]
    # In a group of its own it hears of Ctrl-C once, from us. A second time, it would not save.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as child:
        try:
            output, _ = child.communicate()
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            child.communicate()
            raise
    if child.returncode:
        raise from_status(child.returncode, f"`nebula {arguments[0]}` failed; see above")
    return output


def set_arguments(settings: Settings) -> list[str]:
    return [f"--set={text}" for text in overrides(settings)]


def overrides(settings: Settings) -> list[str]:
    def toml(value: object) -> str:
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(toml, value)) + "]"
        plain = str(value.absolute()) if isinstance(value, Path) else value
        return "" if plain is None else json.dumps(plain, ensure_ascii=False)

    return [f"{key}={toml(value)}" for key, value in settings.items()]


@dataclass(frozen=True)
class Run:
    """A finished `nebula train`."""

    folder: Path

    @property
    def summary(self) -> Record:
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def plan(self) -> Record:
        return json.loads((self.folder / "plan.json").read_text())

    @property
    def steps(self) -> list[Record]:
        return list(map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines()))


@dataclass(frozen=True)
class Runs:
    """Each result is named by all that went into it, so other settings never replace it."""

    out: Path
    overrides: Sequence[str] = ()  # The user's own, which come last.

    def train(self, name: str, job: Path, settings: Settings, keep_model: bool = False) -> Run:
        """Starts, resumes or just finds the run. A finished one gives up its checkpoints."""
        run = Run(self._path(name, [tomllib.loads(job.read_text()), settings, keep_model]))
        mark = run.folder / "plan.json"
        if not mark.exists():
            console.say(f"== {name}")
            nebula("train", *self.arguments(job, settings), "--out", run.folder)
            (run.folder / "bundles/plan.json").rename(mark)
        spent = [run.folder / "bundles", *run.folder.glob("clouds/*/checkpoints")]
        for folder in spent if keep_model else [*spent, run.folder / "model"]:
            shutil.rmtree(folder, ignore_errors=True)
        return run

    def arguments(self, job: Path, settings: Settings) -> list[str]:
        """Names the job on a command line."""
        return [str(job), *set_arguments(settings), *(f"--set={text}" for text in self.overrides)]

    def keep(self, name: str, inputs: object, compute: Callable[[], Record]) -> Record:
        """Any other result that takes time, computed once for these `inputs`."""
        file = Path(f"{self._path(name, inputs)}.json")
        if not file.exists():
            write_text(file, json.dumps(compute()))
        return json.loads(file.read_text())

    def _path(self, name: str, inputs: object) -> Path:
        def identify(path: Path) -> str:
            return cache.file_digest(path) if path.is_file() else str(path.absolute())

        key = json.dumps([inputs, self.overrides], sort_keys=True, default=identify)
        return self.out / f"{name}-{cache.digest(key)[:8]}"


def write_text(file: Path, text: str) -> None:
    """The file appears whole or not at all."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def data_file(folder: Path, *names: str) -> Path:
    """The first of `names` that the data's folder holds."""
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise InputError(f"{folder / names[0]} is missing; the example's README says where to get it")


def sample_rows(file: Path, count: int, out: Path, header: bool = True) -> Path:
    """Writes a fixed random sample of a file with a row on each line to the folder `out`."""
    try:
        lines = file.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    except UnicodeDecodeError as failure:
        raise InputError(f"{file}: byte {failure.start} is not UTF-8") from None
    head, rows = lines[: int(header)], lines[int(header) :]
    if len(rows) <= count:
        return file
    sample = out / f"{file.parent.name}-{count}-{file.name}"
    write_text(sample, "\n".join([*head, *random.Random(0).sample(rows, count), ""]))
    return sample


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ((str(cell).replace("|", r"\|") for cell in line) for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Mapping[Any, float]]  # For each label, y by x.
    levels: Mapping[str, float] = field(default_factory=dict)  # Dashed, across the panel.


@dataclass(frozen=True)
class Section:
    """What one part of a command adds to the results."""

    text: str
    panels: Sequence[Panel] = ()


def loss_curve(run: Run, points: int = 40) -> dict[int, float]:
    """The mean loss of each stretch of steps, by the stretch's last step."""
    steps = run.steps
    size = max(1, len(steps) // points)
    stretches = (steps[start : start + size] for start in range(0, len(steps), size))
    return {part[-1]["step"]: sum(step["loss"] for step in part) / len(part) for part in stretches}


def report(out: Path, sections: Sequence[Section]) -> None:
    """Prints the tables, and writes them as results.md and the panels as results.svg."""
    text = "\n".join(section.text for section in sections)
    panels = [panel for section in sections for panel in section.panels]
    write_text(out / "results.md", text)
    print(text, flush=True)
    if panels:
        _plot(panels, out / "results.svg")


def _plot(panels: Sequence[Panel], file: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(4.8 * len(panels), 3.6), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        for label, line in panel.lines.items():
            marker = "o" if len(line) < 16 else None
            axes.plot(list(line), list(line.values()), label=label, marker=marker)
        for label, level in panel.levels.items():
            axes.axhline(level, label=label, color="gray", linestyle="--")
        if all(isinstance(x, int) for line in panel.lines.values() for x in line):
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(file)
    console.say(f"The plot is {file}")
