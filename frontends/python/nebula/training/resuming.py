"""Gives a run the data and the model that it started with.

Another release, another day or the hub's newest commit might make others of the same job.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nebula import cache
from nebula.data import manifest as manifests
from nebula.data.manifest import Manifest
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.models import hub, shards
from nebula.tasks import preparation
from nebula.training.folder import TrainingFolder

_FIRST_RELEASE = "0.1.0"


def inputs_of(job: Job, folder: TrainingFolder) -> Inputs:
    """Data whose sources have changed is prepared anew, and then told from the run's."""
    if not (record := folder.record_if_sound()):
        return Inputs(job)
    hub.pin(record.commits)
    by_key = {_key_of(data): data for data in _data_in(folder.bundles)}
    files = (folder.bundles / name for name in record.bundles)
    lacking = {file.parent for file in files if not file.exists()}
    stored = {}
    for owner in job.by_data_set():
        data = None if owner.data.prepared else by_key.get(preparation.sources_key(owner))
        if data and data.folder not in lacking and data.is_whole():
            stored[owner.data.name] = data
            if not record.bundles:
                _recover_references(owner, data)
    inputs = Inputs(job, stored=stored)
    return inputs.first_release() if record.release == _FIRST_RELEASE else inputs


def complete_data(data_sets: Sequence[Manifest], bundles: Path) -> None:
    """The compiler puts only what `neb-run` reads in the bundles. Scoring needs more."""
    for copy in _data_in(bundles):
        for data in data_sets:
            if data.splits == copy.splits and _key_of(data) == _key_of(copy):
                _copy(manifests.references_path(data.folder), copy)
                _copy(data.folder / manifests.PRIVATE_FILE, copy)


def data_digest(inputs: Inputs) -> str:
    return cache.digest([data.splits for data in inputs.data_sets])


def model_digest(inputs: Inputs) -> str:
    """Of the models' own files, and so the same however a release exports them."""
    digests = []
    for job, model in zip(inputs.job.by_model(), inputs.models, strict=True):
        if not hub.is_huggingface(job):
            digests.append(model.digest())
            continue
        digests.append(hub.description_digest(hub.description_folder(job)))
        if job.model.init != "random":
            digests.append(shards.weights_digest(job))
    return cache.digest(digests)


def _data_in(bundles: Path) -> Iterator[Manifest]:
    for file in sorted(bundles.glob(f"*/data/**/{manifests.FILE_NAME}")):
        with suppress(InputError):
            yield Manifest.load(file.parent)


def _recover_references(job: Job, stored: Manifest) -> None:
    """Release 0.1.0 kept none with the run. Today's are right if today's tensors are the same."""
    if "eval" in stored.splits and preparation.is_text(job):
        with suppress(InputError, PermissionError):
            fresh = preparation.prepare_cached(job)
            if fresh.splits.get("eval", {}).get("sha256") == stored.splits["eval"]["sha256"]:
                _copy(manifests.references_path(fresh.folder), stored)


def _key_of(data: Manifest) -> str | None:
    return data.preparation.get("key")


def _copy(file: Path, data: Manifest) -> None:
    if file.exists():
        (data.folder / file.name).unlink(missing_ok=True)  # It may be a link to `file`.
        shutil.copy(file, data.folder)
