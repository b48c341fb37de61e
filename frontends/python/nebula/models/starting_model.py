"""The model that a job with a Hugging Face source starts from, exported to ONNX once."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from nebula import console, processes, sealed_cache
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.models import heads, hub
from nebula.models.source import GRAPH_FILE, copy_tokenizer
from nebula.models.start_record import StartRecord
from nebula.tasks import PARTS, task_of
from nebula.tasks.part import Part

# Raise this when the same model would export differently, so that caches are not reused.
_REVISION = 4


class StartingModel:
    def __init__(self, job: Job, manifest: Manifest | None, first_release: bool = False) -> None:
        """The graph of a `Part` does not depend on the data, and takes no manifest."""
        export = _Export(job, manifest, _head(job, manifest, first_release), first_release)
        files = _file_digests(job)
        key = [
            _REVISION,
            first_release,
            *files,
            job.model.task,
            job.train.seed,
            asdict(export.head),
            task_of(job).graph_inputs(manifest) if manifest else _part(job).graph_key(job),
        ]

        def make(out: Path) -> None:
            export.run(out)
            # The cache would give this export to every later job that has the earlier files.
            if _file_digests(job) != files:
                raise job.error(
                    "model.source",
                    f'"{job.model.source}" changed while it was read; run the command again',
                )

        self.folder = sealed_cache.entry("models", key, make)

    @property
    def graph(self) -> Path:
        return self.folder / GRAPH_FILE

    @property
    def record(self) -> StartRecord:
        return StartRecord.load(self.folder)

    def digest(self) -> str:
        return self.folder.name


@dataclass(frozen=True)
class _Export:
    job: Job
    manifest: Manifest | None
    head: heads.Head
    first_release: bool

    def run(self, out: Path) -> None:
        source = hub.description_folder(self.job)
        # A recipe's network also reads the configuration of the models that feed it.
        commits = dict(item for job in self.job.producers for item in hub.commits(job).items())
        with console.working(f"Exporting {self.job.model.source} to ONNX"):
            if sys.modules.get("torch"):
                self._run_pytorch(source, out, commits)
            else:
                # Imported here, PyTorch would hold its memory for as long as training lasts.
                processes.call_isolated(self._run_pytorch, source, out, commits)
        copy_tokenizer(source, out)

    def _run_pytorch(self, source: Path, out: Path, commits: dict[str, str]) -> None:
        from nebula.models import pytorch_export, pytorch_first_release, pytorch_loading
        from nebula.networks import loading

        hub.pin(commits)
        load = pytorch_first_release.load if self.first_release else pytorch_loading.load
        if self.manifest:
            task = task_of(self.job)
            loaded = load(self.job, task.auto_class, self.head, source)
            signature = pytorch_export.Signature(task.graph_inputs(self.manifest), task.logits)
            pytorch_loading.save(self.job, loaded, signature, source, out)
        else:
            kind = _part(self.job).network()
            loaded = load(self.job, kind.auto_class, self.head, source)
            loading.export(kind, self.job, loaded, source, out, self.first_release)


def _file_digests(job: Job) -> list[str | None]:
    description = hub.description_digest(hub.description_folder(job))
    return [description, None if job.model.init == "random" else hub.fetch_weights(job)]


def _head(job: Job, manifest: Manifest | None, first_release: bool) -> heads.Head:
    if not manifest:
        return heads.Head()
    if first_release:
        return heads.Head(task_of(job).model_config(manifest))
    return heads.choose(job, manifest)


def _part(job: Job) -> Part:
    return PARTS[job.model.task or ""]
