"""The model that a job with a Hugging Face source starts from, exported to ONNX once."""

import gc
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path

from nebula import cache, console, processes, sealed_cache
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.models import heads, hub, shards, special_tokens
from nebula.models.source import GRAPH_FILE, copy_tokenizer
from nebula.models.start_record import StartRecord
from nebula.models.starting_weights import StartingWeights
from nebula.tasks import PARTS, task_of
from nebula.tasks.part import Part

# Raise this when the same model would export differently, so that caches are not reused.
_REVISION = 6


class Making(Enum):
    USUAL = auto()
    FIRST_RELEASE = auto()  # as release 0.1.0 did, for a run that it began
    SHAPES_ONLY = auto()  # from config.json, with no look at the weights


class StartingModel:
    def __init__(self, job: Job, manifest: Manifest | None, making: Making = Making.USUAL) -> None:
        """The graph of a `Part` does not depend on the data, and takes no manifest."""
        export = _Export(job, manifest, _head(job, manifest, making), making)
        files = _file_digests(job, making)
        key = [
            _REVISION,
            making.name,
            *files,
            job.model.task,
            job.model.init,
            job.train.seed,
            asdict(export.head),
            task_of(job).graph_key(job, manifest) if manifest else _part(job).graph_key(job),
            job.model.special_tokens,
        ]

        def make(out: Path) -> None:
            export.run(out)
            # The cache would give this export to every later job that has the earlier files.
            if _file_digests(job, making) != files:
                raise job.error(
                    "model.source",
                    f'"{job.model.source}" changed while it was read; run the command again',
                )

        self.folder = sealed_cache.entry("models", key, make)
        self.shards = shards.find(job) if _has_weights(job, making) else None

    @property
    def weights(self) -> StartingWeights:
        return StartingWeights(self.folder, self.shards)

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
    making: Making

    def run(self, out: Path) -> None:
        source = hub.description_folder(self.job)
        # A recipe's network also reads the configuration of the models that feed it.
        jobs = (self.job, *self.job.producers)
        commits = dict(item for job in jobs for item in hub.commits(job).items())
        name, is_whole = self.job.model.source, self.making is not Making.SHAPES_ONLY
        with console.working(f"Exporting {name} to ONNX" if is_whole else f"Tracing {name}"):
            if sys.modules.get("torch"):
                self._run_pytorch(source, out, commits)
            else:
                # Imported here, PyTorch would hold its memory for as long as training lasts.
                processes.call_isolated(self._run_alone, source, out, commits)
        copy_tokenizer(special_tokens.folder_with(self.job), out)

    def _run_alone(self, source: Path, out: Path, commits: dict[str, str]) -> None:
        gc.disable()  # This process is short, and would spend a tenth of it looking for garbage.
        self._run_pytorch(source, out, commits)

    def _run_pytorch(self, source: Path, out: Path, commits: dict[str, str]) -> None:
        from nebula.models import (
            pytorch_experts,
            pytorch_first_release,
            pytorch_loading,
            pytorch_shapes,
        )
        from nebula.networks import loading

        hub.pin(commits)
        load: Callable[..., pytorch_loading.Loaded] = pytorch_shapes.load
        if self.making is Making.FIRST_RELEASE:
            load = pytorch_first_release.load
        elif self.making is Making.USUAL:
            # A recipe's network adds layers to the very model, so no other can stand in for it.
            load = partial(pytorch_loading.load, may_be_hollow=bool(self.manifest))
        if self.manifest:
            task = task_of(self.job)
            loaded = load(self.job, task.auto_class, self.head, source)
            signature = task.signature(self.job, self.manifest)
            signature = pytorch_experts.with_penalty(signature, loaded.model)
            pytorch_loading.save(self.job, loaded, signature, source, out)
        else:
            kind = _part(self.job).network()
            loaded = load(self.job, kind.auto_class, self.head, source)
            loading.export(kind, self.job, loaded, source, out, self.making is Making.FIRST_RELEASE)


def _has_weights(job: Job, making: Making) -> bool:
    return job.model.init != "random" and making is not Making.SHAPES_ONLY


def _file_digests(job: Job, making: Making) -> list[str | None]:
    description = hub.description_digest(hub.description_folder(job))
    identify = hub.fetch_weights if making is Making.FIRST_RELEASE else shards.weights_digest
    added = sorted(Path(job.model.adapter).glob("adapter_*")) if job.model.adapter else []
    weights = identify(job) if _has_weights(job, making) else None
    return [description, weights, *map(cache.file_digest, added)]


def _head(job: Job, manifest: Manifest | None, making: Making) -> heads.Head:
    if not manifest:
        return heads.Head()
    if making is Making.FIRST_RELEASE:
        return heads.Head(task_of(job).model_config(manifest))
    return heads.choose(job, manifest)


def _part(job: Job) -> Part:
    return PARTS[job.model.task or ""]
