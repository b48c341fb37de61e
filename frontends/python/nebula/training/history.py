"""The run's metrics.jsonl and eval.jsonl, as views of the clouds' own files, which are only read.

A cloud cuts its files whenever the run goes back, and the views follow. But a cloud that was
restored from its mirror no longer has its earlier lines, so for a step that some cloud lacks the
views keep what they had. They drop a step only if it is unsaved and no cloud has reached it.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from nebula.training import records
from nebula.training.folder import TrainingFolder
from nebula.training.records import Record
from nebula.training.tail import Tail

# Completes a cloud's evaluation with the task's scores. It is also given the cloud's name.
Scorer = Callable[[Record, str], Record]


class History:
    def __init__(
        self,
        folder: TrainingFolder,
        clouds: Sequence[str],
        score: Scorer | None,
        data_of: Mapping[str, str | None],
        saved_step: int,
    ) -> None:
        """If the job has several data sets, `data_of` names the one that each cloud evaluates.

        Without `score`, the evaluations are left as they are.
        """
        runs = {cloud: folder.run(cloud) for cloud in clouds}
        files = {cloud: run / "metrics.jsonl" for cloud, run in runs.items()}
        self._steps = _Steps(files, folder.metrics, saved_step)
        self._sources = {cloud: _Source(run / "eval.jsonl") for cloud, run in runs.items()}
        self._evaluations = _View(folder.evaluations)
        self._score = score
        self._data_of = data_of

    @property
    def steps(self) -> Sequence[Record]:
        return self._steps.view.records

    @property
    def evaluations(self) -> Sequence[Record]:
        """By step, and then in the order of the data sets."""
        return self._evaluations.records

    def poll(self, absent: Collection[str] = ()) -> tuple[list[Record], list[Record]]:
        """Takes in what the clouds have written, and returns the new steps and evaluations.

        No step waits for the line of a cloud that is `absent`.
        """
        steps, has_started_over = self._steps.poll(absent)
        have_changed = [source.poll() for source in self._sources.values()]
        if self._score and (has_started_over or any(have_changed)):
            return steps, self._derive_evaluations(self._score)
        return steps, []

    def save(self) -> None:
        """After a failure, the next call writes what this one could not."""
        self._steps.view.save()
        self._evaluations.save()

    def _derive_evaluations(self, score: Scorer) -> list[Record]:
        earlier = {(line["step"], line.get("data")): line for line in self.evaluations}
        derived, fresh = {}, []
        for cloud, source in self._sources.items():
            data = self._data_of.get(cloud)
            for line in source.records:
                key = (line["step"], data)
                if line.get("loss") is None or key in derived:
                    continue
                if key in earlier and earlier[key].get("loss") == line["loss"]:
                    derived[key] = earlier[key]
                else:
                    named = {"data": data} if data else {}
                    derived[key] = {"step": line["step"], **named, **score(line, cloud)}
                    fresh.append(derived[key])
        # The evaluation at the start stands or falls with the first step's line.
        incomplete = self._steps.incomplete
        kept = {key: line for key, line in earlier.items() if max(key[0], 1) in incomplete}
        rank = {data: index for index, data in enumerate(self._data_of.values())}
        lines = (kept | derived).values()
        self._evaluations.replace(
            sorted(lines, key=lambda x: (x["step"], rank.get(x.get("data"), 0)))
        )
        return fresh


class _Steps:
    """Merges a step once every cloud has passed it."""

    def __init__(self, files: Mapping[str, Path], out: Path, saved_step: int) -> None:
        self.view = _View(out)
        self.incomplete: set[int] = set()  # the view's steps that some cloud has no line for
        self._files = files
        self._saved_step = saved_step
        self._tails: list[Tail] = []
        self._queues: list[deque[Record]] = []

    def poll(self, absent: Collection[str]) -> tuple[list[Record], bool]:
        """Returns the new steps, and whether the clouds' files were read anew."""
        starts_over = not self._tails or any(tail.was_cut() for tail in self._tails)
        if starts_over:
            self._tails = [Tail(file) for file in self._files.values()]
            self._queues = [deque() for _ in self._files]
        for tail, queue in zip(self._tails, self._queues, strict=True):
            queue.extend(records.parse(tail.read()))
        if starts_over:
            reached = max(
                [self._saved_step, *(queue[-1]["step"] for queue in self._queues if queue)]
            )
            self.view.replace([line for line in self.view.records if line["step"] <= reached])
            self.incomplete = {line["step"] for line in self.view.records}
        return self._merge_queued(absent), starts_over

    def _merge_queued(self, absent: Collection[str]) -> list[Record]:
        queues = zip(self._files, self._queues, strict=True)
        awaited = [queue for cloud, queue in queues if cloud not in absent]
        merged = []
        while all(awaited) and (filled := list(filter(None, self._queues))):
            step = min(queue[0]["step"] for queue in filled)
            lines = [queue.popleft() for queue in filled if queue[0]["step"] == step]
            if len(lines) == len(self._queues):
                self.incomplete.discard(step)
            elif step in self.incomplete:
                continue
            else:
                self.incomplete.add(step)
            merged.append(records.merge_step(lines))
        if merged and self.view.records and merged[0]["step"] <= self.view.records[-1]["step"]:
            by_step = {line["step"]: line for line in [*self.view.records, *merged]}
            self.view.replace([by_step[step] for step in sorted(by_step)])
        else:
            self.view.records.extend(merged)
        return merged


class _Source:
    """All lines of a file that another process appends to and cuts."""

    def __init__(self, file: Path) -> None:
        self.records: list[Record] = []
        self._tail = Tail(file)

    def poll(self) -> bool:
        """Returns whether they have changed."""
        if was_cut := self._tail.was_cut():
            self.records, self._tail = [], Tail(self._tail.file)
        fresh = records.parse(self._tail.read())
        self.records += fresh
        return was_cut or bool(fresh)


class _View:
    """A file of which only lines that change are written, so a kill cannot lose the others."""

    def __init__(self, file: Path) -> None:
        lines = Tail(file).read()
        self.records = records.parse(lines)
        self._file = file
        # Where each line that is on disk starts, and where the last one ends.
        self._offsets = [0]
        for line, record in zip(lines, self.records, strict=False):
            if line != json.dumps(record):
                break
            self._offsets.append(self._offsets[-1] + len(line) + 1)
        self._needs_cut = file.exists()

    def replace(self, lines: list[Record]) -> None:
        pairs = enumerate(zip(self.records, lines, strict=False))
        same = next((index for index, (old, new) in pairs if old != new), len(lines))
        self._needs_cut |= len(self._offsets) > same + 1
        del self._offsets[same + 1 :]
        self.records = lines

    def save(self) -> None:
        if self._needs_cut and self._file.exists():
            os.truncate(self._file, self._offsets[-1])
        self._needs_cut = False
        if lines := [json.dumps(line) + "\n" for line in self.records[len(self._offsets) - 1 :]]:
            self._needs_cut = True  # A write that fails may leave half a line.
            with self._file.open("a") as stream:
                stream.writelines(lines)
            self._needs_cut = False
            for line in lines:
                self._offsets.append(self._offsets[-1] + len(line))
