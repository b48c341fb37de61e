"""Messages and progress. They go to stderr, which leaves stdout to a command's `results`."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

# Markup is off because messages quote the user's labels and file names.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
results = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def drop_unwritable_messages() -> None:
    """A closed terminal, a broken pipe or a full log then costs the messages, and never the work.

    This replaces stderr itself, since libraries and the interpreter's exit write there too.
    """
    if (stream := sys.__stderr__) and stream is sys.stderr:
        file = _LossyFile(stream.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True)


def say(message: str) -> None:
    console.print(message)


def warn(message: str) -> None:
    console.print(Text.assemble(("warning: ", "bold yellow"), message))


def error(message: str) -> None:
    console.print(Text.assemble(("error: ", "bold red"), message))


@contextmanager
def working(description: str) -> Iterator[None]:
    """Announces work of unknown length: a spinner on a terminal, otherwise one line."""
    if console.is_interactive:
        with console.status(Text(description)):
            yield
    else:
        say(description)
        yield


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Announces countable work, and yields a function that takes each further amount done."""
    if not console.is_interactive:
        say(description)
        yield lambda amount: None
        return
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_bandwidth(bits_per_second: float) -> str:
    return format_bytes(bits_per_second).replace("B", "bit/s")


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 59.5:
        return f"{seconds:.3g} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"
