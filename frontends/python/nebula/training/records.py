"""Joins the clouds' JSON Lines files into the run's own, line by line as they grow."""

import json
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


def cut_back(file: Path, step: int) -> int:
    """Drops the lines after `step`, which a resumed run writes again. Returns the size left."""
    if not file.exists():
        return 0
    size = 0
    with file.open("rb") as lines:
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
            size += len(line)
    os.truncate(file, size)
    return size


def merge_step(records: Sequence[Record]) -> Record:
    """A step as the cloud that knows the loss saw it, with the traffic of all links.

    Clouds that sync only now and then each have a loss of their own, and the step has their mean.
    """
    merged = dict(next((record for record in records if record["loss"] is not None), records[0]))
    for record in records:
        merged |= {name: value for name, value in record.items() if name not in merged}
    losses = [record["loss"] for record in records if record["loss"] is not None]
    if len(set(losses)) > 1:
        merged["loss"] = statistics.fmean(losses)
    merged["wire_bytes"] = sum(record["sent_bytes"] for record in records)
    del merged["sent_bytes"]
    return merged


class StepMerger:
    """Appends a step to `out` once every cloud has reported it."""

    def __init__(self, sources: Sequence[Path], out: Path, resumed_step: int) -> None:
        # Left to the clouds, the cut would come after we had read the stale lines.
        for source in sources:
            cut_back(source, resumed_step)
        self._queues = [(Tail(source), deque[str]()) for source in sources]
        self._out = out
        out.write_bytes(b"")

    def poll(self) -> list[Record]:
        for tail, queue in self._queues:
            queue.extend(tail.read())
        steps = []
        while all(queue for _, queue in self._queues):
            steps.append(merge_step([json.loads(queue.popleft()) for _, queue in self._queues]))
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
        self._out = out
        self._score = score
        self._names = names
        self._by_step = {(record["step"], record.get("data")): record for record in read(out)}

    def poll(self) -> list[Record]:
        fresh = []
        for tail in self._tails:
            for record in map(json.loads, tail.read()):
                name = self._names.get(tail.file.parent.name)
                key = (record["step"], name)
                if record.get("loss") is not None and key not in self._by_step:
                    named = {"data": name} if name else {}
                    scores = self._score(record, tail.file.parent)
                    self._by_step[key] = {"step": record["step"], **named, **scores}
                    fresh.append(self._by_step[key])
        _append(self._out, fresh)
        return fresh

    def at(self, step: int) -> Record | None:
        """That of the first data set that has one."""
        keys = ((step, name) for name in [None, *self._names.values()])
        return next((self._by_step[key] for key in keys if key in self._by_step), None)


def _append(file: Path, records: Sequence[Record]) -> None:
    if records:
        with file.open("a") as stream:
            stream.writelines(json.dumps(record) + "\n" for record in records)
