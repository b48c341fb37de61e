"""What a run's checkpoints remember of its sources and data; see tools/neb-compile/Origin.h."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nebula import console
from nebula.data import manifest as manifests
from nebula.data.manifest import Manifest
from nebula.errors import InputError
from nebula.export import unrecorded_data
from nebula.export.checkpoint import STATE_FILE, Checkpoint
from nebula.job import Job
from nebula.models.source_note import SourceNote
from nebula.tasks import preparation

_DATA_PREFIX = "origin.data/"


class Origin:
    def __init__(self, checkpoint: Checkpoint, prepared: Path | None) -> None:
        """`prepared` is the user's --data, for what the run did not record."""
        self._checkpoint = checkpoint
        self._prepared = prepared
        self.is_recorded = False  # Release 0.1 recorded none.
        self.sources: SourceNote | None = None
        self.earlier_plans: set[str] = set()
        self._data: dict[str, Manifest] = {}
        for file in (share.folder / STATE_FILE for share in checkpoint.shares):
            try:
                self._read(json.loads(file.read_bytes()).get("model", {}))
            except (OSError, ValueError, AttributeError, TypeError, InputError) as failure:
                raise InputError(f"{file}: is damaged; copy it again") from failure

    def data(self, job: Job) -> Manifest:
        """The data of a job from `by_model`, as the compiler saw it."""
        name = job.data.name or ""
        if name not in self._data:
            stored = next(self._stored_data(job), None)
            self._data[name] = stored or unrecorded_data.prepare_again(job, self._checkpoint)
        return self._data[name]

    def evaluation_data(self, job: Job) -> Manifest | None:
        """The run's own evaluation rows, if they are at hand."""
        wanted = self.data(job).splits.get("eval", {}).get("sha256")

        def candidates() -> Iterator[Manifest]:
            yield from self._stored_data(job)
            yield preparation.prepare_cached(job)

        with suppress(InputError):
            for data in candidates() if wanted else ():
                if data.has_tensors("eval") and data.splits["eval"]["sha256"] == wanted:
                    return data
        return None

    def class_names(self, job: Job) -> list[str] | None:
        """A run that was compiled from the manifest alone has not seen the rare classes' names."""
        data = self.data(job)
        if not data.lacks_names:
            return list(data.label_names) if data.label_names else None
        key = data.preparation.get("key")
        with suppress(InputError):
            for other in self._stored_data(job):
                if other.preparation.get("key") == key and not other.lacks_names:
                    return list(other.label_names or ())
            if preparation.sources_key(job) == key:
                again = preparation.prepare_cached(job)
                if again.shared_label_names == data.label_names:
                    return list(again.label_names or ())
        console.warn(
            f"{len(data.rare_classes)} rare classes go by their numbers, as their names stayed "
            "with the data; for those, give its owner's prepared folder with --data"
        )
        return list(data.label_names or ())

    def _read(self, model: dict[str, str]) -> None:
        self.is_recorded |= "origin.sha256" in model
        if note := model.get("origin.sources"):
            self.sources = SourceNote.parse(note)
        self.earlier_plans.update(json.loads(model.get("origin.earlier_plans", "[]")))
        for key, files in model.items():
            if key.startswith(_DATA_PREFIX):
                self._data[key.removeprefix(_DATA_PREFIX)] = _load(json.loads(files))

    def _stored_data(self, job: Job) -> Iterator[Manifest]:
        yield from unrecorded_data.in_bundles(job, self._checkpoint)
        yield from map(Manifest.load, filter(None, [self._prepared, job.data.prepared]))


def _load(files: dict[str, Any]) -> Manifest:
    with tempfile.TemporaryDirectory() as scratch:
        for name in files.keys() & {manifests.FILE_NAME, manifests.PRIVATE_FILE}:
            Path(scratch, name).write_text(json.dumps(files[name]))
        return Manifest.load(Path(scratch))
