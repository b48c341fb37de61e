"""Pairs a checkpoint with the very models that its run began with, or refuses the job."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nebula import console, sealed_cache
from nebula.data.tokenizer import tokenizer_folder
from nebula.errors import InputError
from nebula.export.checkpoint import Checkpoint
from nebula.export.origin import Origin
from nebula.export.trained_weights import TrainedWeights
from nebula.export.watch import Watch
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.models import hub
from nebula.models.onnx_file import OnnxFile
from nebula.models.shards import Shards
from nebula.models.source import INDEX_FILE, ModelSource, tokenizer_files
from nebula.models.starting_model import StartingModel
from nebula.models.starting_weights import StartingWeights
from nebula.tasks import PARTS
from nebula.tasks.preparation import is_text

# The rest of a manifest's `preparation` is of use to the model.
_ABOUT_THE_ROWS = ("key", "revision", "columns", "counts", "notes")


@dataclass(frozen=True)
class TrainedModel:
    """All that an export of one model is made of."""

    job: Job  # from `by_model`
    graph: Path  # of the starting model
    weights: TrainedWeights
    tokenizer: Path | None  # the folder with its files
    class_names: list[str] | None = None
    # For each class that the starting model knows only by its number, the true name.
    true_names: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)  # see `Setup.facts`
    shards: Shards | None = None  # those that a Hugging Face model's graph names

    @cached_property
    def start(self) -> StartingWeights:
        """Of a Hugging Face model."""
        return StartingWeights(self.graph.parent, self.shards)


def verify(
    job: Job, checkpoint: Checkpoint, origin: Origin, watch: Watch, adapter_only: bool = False
) -> list[TrainedModel]:
    """The job's models, but for those of a cloud that gave no weights. `watch` gets their files."""
    if origin.sources:
        hub.pin(origin.sources.commits)
        job = replace(job, train=replace(job.train, seed=origin.sources.seed))

    is_blind = adapter_only and not job.models and not _has_all_weights(job)

    def check(inputs: Inputs) -> None:
        for own, source in zip(job.by_model(), inputs.models, strict=True):
            _watch_source(own, source, watch)
        folders = [f"--check={share.folder}" for share in checkpoint.shares]
        inputs.call_compiler(*folders, *["--without-weights"] * is_blind)
        if origin.sources:
            origin.sources.check(job, inputs.models)

    stored = {own.data.name: origin.data(own) for own in job.by_model() if _needs_data(own)}
    inputs = Inputs(job, stored=stored)
    # The check leaves out drawn weights, which may be frozen, and release 0.1 drew other ones.
    inputs = inputs if origin.is_recorded else inputs.first_release()
    sources = (inputs.shapes_only() if is_blind else inputs).fitting(check).models
    models = []
    for own, source in zip(job.by_model(), sources, strict=True):
        is_producer = own.model.name != job.model.name
        if not is_producer or _has_weights(own, checkpoint):
            with watch.reading():
                tensors = checkpoint.weights(own.model.name if job.models else None)
                weights = TrainedWeights(own, tensors, tensors.descriptions)
            shards = source.shards if isinstance(source, StartingModel) else None
            if shards and not adapter_only:
                shards.download()
                watch.add(shards.folder / shard.name for shard in shards.files)
                shards.checked_files()
            model = TrainedModel(own, source.graph, weights, _tokenizer(own, source), shards=shards)
            models.append(_with_data(model, origin) if _needs_data(own) else model)
    return models


def _has_all_weights(job: Job) -> bool:
    folder = hub.description_folder(job)
    files = hub.weight_files(folder)
    return bool(files) and len(files) >= len(hub.standing_for(folder / INDEX_FILE))


def _needs_data(job: Job) -> bool:
    if hub.is_huggingface(job):
        return job.model.task not in PARTS
    return is_text(job) or bool(job.data.prepared)


def _with_data(model: TrainedModel, origin: Origin) -> TrainedModel:
    data, names = origin.data(model.job), origin.class_names(model.job)
    facts = {key: value for key, value in data.preparation.items() if key not in _ABOUT_THE_ROWS}
    true_names = dict(zip(data.label_names or (), names or (), strict=True))
    return replace(model, class_names=names, true_names=true_names, facts=facts)


def _tokenizer(job: Job, source: ModelSource) -> Path | None:
    if hub.is_huggingface(job):
        return source.graph.parent
    return tokenizer_folder(job) if is_text(job) else None


def _watch_source(job: Job, source: ModelSource, watch: Watch) -> None:
    if isinstance(source, OnnxFile):
        watch.add([source.graph])
        watch.add(source.external_files())
        watch.add(tokenizer_files(folder) if (folder := _tokenizer(job, source)) else ())
        return
    folder = source.graph.parent
    watch.add(folder.iterdir())
    if not sealed_cache.is_intact(folder):
        raise InputError(f"{folder}: changed while it was read; run the command again")


def _has_weights(producer: Job, checkpoint: Checkpoint) -> bool:
    name, cloud = producer.model.name, producer.model.cloud
    step = checkpoint.step_of(cloud)
    if not step:
        console.warn(f'model "{name}" is left out: there are no weights of cloud "{cloud}"')
    elif step < checkpoint.step:
        console.warn(f'model "{name}" is that of step {step}: cloud "{cloud}" has no later one')
    return step > 0
