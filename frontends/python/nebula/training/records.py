"""Joins the clouds' JSON Lines files into the run's own, line by line as they grow.

The clouds may go back further than foreseen, as when a checkpoint proves damaged. They then cut
their files, and the run's own follow.
"""

import json
import math
import os
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nebula.training.tail import Tail

Record = dict[str, Any]


def read(file: Path) -> list[Record]:
    return [json.loads(line) for line in Tail(file).read()]


def cut_back(file: Path, step: int) -> None:
    """Drops the lines after `step`, which a resumed run writes again, or from a damaged one on."""
    if not file.exists():
        return
    size = 0
    with file.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") or _step_of(line) > step:
                break
            size += len(line)
    os.truncate(file, size)


def _step_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return math.inf


def merge_step(records: Sequence[Record]) -> Record:
    """A step as the cloud that knows the loss saw it, with the traffic of all links.

    Clouds that sync only now and then each have a loss of their own, and the step has their mean.
    """
    merged = dict(next((record for record in records if record["loss"] is not None), records[0]))
    for record in records:
        merged |= {name: value for name, value in record.items() if merged.get(name) is None}
    losses = [record["loss"] for record in records if record["loss"] is not None]
    if len(set(losses)) > 1:
        merged["loss"] = statistics.fmean(losses)
    merged["wire_bytes"] = sum(record["sent_bytes"] for record in records)
    del merged["sent_bytes"]
    return merged


class StepMerger:
    """Appends a step to `out` once every cloud has reached it. One that was away lacks some."""

    def __init__(self, sources: Sequence[Path], out: Path, resumed_step: int) -> None:
        # Left to the clouds, the cut would come after we had read the stale lines.
        for source in sources:
            cut_back(source, resumed_step)
        self._sources = sources
        self._out = out
        self._start_over()

    def _start_over(self) -> None:
        self._tails = [Tail(source) for source in self._sources]
        self._queues = [deque[Record]() for _ in self._sources]
        self._out.write_bytes(b"")

    def poll(self) -> list[Record]:
        if any(tail.was_cut() for tail in self._tails):
            self._start_over()
        for tail, queue in zip(self._tails, self._queues, strict=True):
            queue.extend(map(json.loads, tail.read()))
        steps = []
        while all(self._queues):
            step = min(queue[0]["step"] for queue in self._queues)
            steps.append(merge_step([q.popleft() for q in self._queues if q[0]["step"] == step]))
        _append(self._out, steps)
        return steps


class EvaluationMerger:
    """Appends each evaluation to `out` with the task's scores, from the cloud that knows it.

    If the job has several data sets, `names` gives the one that each cloud owns.
    """

    def __init__(
        self,
        sources: Sequence[Path],
        out: Path,
        resumed_step: int,
        score: Callable[[Record, Path], Record],
        names: Mapping[str | None, str | None],
    ) -> None:
        for source in sources:
            cut_back(source, resumed_step)
        cut_back(out, resumed_step)
        self._tails = [Tail(source) for source in sources]
        self._known: dict[Path, dict[int, Record]] = {source: {} for source in sources}
        self._out = out
        self._score = score
        self._names = names
        self._by_step = {(record["step"], record.get("data")): record for record in read(out)}
        self.poll()  # Only a line that has been read can be missed once a cloud cuts it.

    def poll(self) -> list[Record]:
        fresh = []
        for index, tail in enumerate(self._tails):
            name = self._names.get(tail.file.parent.name)
            if tail.was_cut():
                tail = self._tails[index] = Tail(tail.file)
                self._forget_cut_lines(tail.file, name)
            for record in map(json.loads, tail.read()):
                key = (record["step"], name)
                self._known[tail.file][record["step"]] = record
                if record.get("loss") is not None and key not in self._by_step:
                    named = {"data": name} if name else {}
                    scores = self._score(record, tail.file.parent)
                    self._by_step[key] = {"step": record["step"], **named, **scores}
                    fresh.append(self._by_step[key])
                    _append(self._out, fresh[-1:])
        return fresh

    def _forget_cut_lines(self, source: Path, name: str | None) -> None:
        kept = {record["step"]: record for record in read(source)}
        for step, record in self._known[source].items():
            if kept.get(step) != record:
                self._by_step.pop((step, name), None)
        self._known[source] = kept
        self._out.write_bytes(b"")
        _append(self._out, list(self._by_step.values()))

    def at(self, step: int) -> Record | None:
        """That of the first data set that has one."""
        keys = ((step, name) for name in [None, *self._names.values()])
        return next((self._by_step[key] for key in keys if key in self._by_step), None)


def _append(file: Path, records: Sequence[Record]) -> None:
    if records:
        with file.open("a") as stream:
            stream.writelines(json.dumps(record) + "\n" for record in records)
