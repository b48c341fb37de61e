"""Shows training as it goes: a bar on a terminal, a line every few seconds elsewhere."""

import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from nebula.console import console, format_bytes, format_duration, say
from nebula.training.records import Record

_SECONDS_BETWEEN_LINES = 5
STEPS_AVERAGED = 20


def format_scores(scores: Mapping[str, Any]) -> str:
    numbers = {name: value for name, value in scores.items() if isinstance(value, float)}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in numbers.items())


class Display:
    def __init__(self, total_steps: int, earlier: Sequence[Record]) -> None:
        self._total = total_steps
        self._recent = deque(earlier, maxlen=STEPS_AVERAGED)
        self._next_line_at = 0.0
        self._bar = Progress(
            TextColumn("step {task.completed}/{task.total}"),
            BarColumn(bar_width=None, table_column=Column(max_width=40, ratio=1)),
            TextColumn("{task.description}", markup=False),
            console=console,
            expand=console.width < 120,
            refresh_per_second=4,
        )
        done = earlier[-1]["step"] if earlier else 0
        self._task = self._bar.add_task("starting", total=total_steps, completed=done)

    def __enter__(self) -> Self:
        if console.is_interactive:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, failure: BaseException | None, trace: TracebackType | None
    ) -> None:
        if console.is_interactive:
            self._bar.stop()

    def show_steps(self, steps: Sequence[Record]) -> None:
        if not steps:
            return
        self._recent.extend(steps)
        step = steps[-1]["step"]
        if console.is_interactive:
            self._bar.update(self._task, completed=step, description=self._describe())
        elif time.monotonic() >= self._next_line_at or step == self._total:
            say(f"step {step}/{self._total}  {self._describe()}")
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES

    def show_evaluations(self, evaluations: Sequence[Record]) -> None:
        """The last step's evaluation is left to the closing summary."""
        for scores in evaluations:
            if scores["step"] < self._total:
                data = f" of {scores['data']}" if "data" in scores else ""
                say(f"Evaluation{data} at step {scores['step']}: {format_scores(scores)}")

    def _describe(self) -> str:
        def recent(key: str) -> list[float]:
            # A step has no loss if the one cloud that knew it has lost its folder.
            return [step[key] for step in self._recent if step[key] is not None]

        seconds = statistics.median(recent("seconds"))
        parts = [f"loss {statistics.fmean(losses):.4f}"] if (losses := recent("loss")) else []
        parts += [
            f"{name.removeprefix('loss.')} {value:.3f}"
            for name, value in self._recent[-1].items()
            if name.startswith("loss.") and value != self._recent[-1]["loss"]
        ]
        parts.append(f"{format_duration(seconds)}/step")
        if traffic := statistics.fmean(recent("wire_bytes")):
            parts.append(f"{format_bytes(traffic)}/step")
        if steps_left := self._total - self._recent[-1]["step"]:
            parts.append(f"{format_duration(max(1, round(steps_left * seconds)))} left")
        return "  ".join(parts)
