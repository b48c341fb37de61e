"""A job's model and data, turned into the ONNX and tensor files that the compiler takes."""

import json
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from nebula import cache, console, tools
from nebula.data.manifest import Manifest
from nebula.data.tokenizer import hide_pytorch
from nebula.errors import InputError
from nebula.job import Job, prepared_override
from nebula.models import hub, size
from nebula.models.shards import Stored
from nebula.models.source import ModelSource
from nebula.models.source_note import SourceNote
from nebula.models.starting_model import Making, StartingModel
from nebula.tasks import PARTS, check_parts
from nebula.tasks.preparation import prepare_cached


class Inputs:
    """Each part is made when it is first needed, or found in the cache."""

    def __init__(
        self,
        job: Job,
        prepared: Path | None = None,
        *,
        stored: Mapping[str | None, Manifest] | None = None,
        fetch_weights: bool = False,
    ) -> None:
        """`stored` holds the data that a run began with, by the name of each data set. With
        `fetch_weights`, bundles name their pretrained weights in place of holding them."""
        if prepared and job.data_sets:
            raise InputError("the job has several data sets; write --data NAME=DATA for each")
        check_parts(job)
        self.job = job
        self.fetch_weights = fetch_weights
        self._prepared = prepared
        self._stored = stored or {}
        self._making = Making.USUAL
        self._has_announced = False

    def first_release(self) -> "Inputs":
        """The same data with the starting models of release 0.1.0, for a run that it began."""
        return self._made(Making.FIRST_RELEASE)

    def shapes_only(self) -> "Inputs":
        """The same data with a model whose weights are not even looked for."""
        return self._made(Making.SHAPES_ONLY)

    def _made(self, making: Making) -> "Inputs":
        other = Inputs(
            self.job, self._prepared, stored=self._stored, fetch_weights=self.fetch_weights
        )
        other._making = making
        return other

    def fitting(self, check: Callable[["Inputs"], object]) -> "Inputs":
        """The inputs that a stored run began with: those for which `check` raises no error."""
        try:
            check(self)
        except InputError as failure:
            is_usual = self._making is Making.USUAL
            if not (is_usual and any(map(hub.is_huggingface, self.job.by_model()))):
                raise
            try:
                check(earlier := self.first_release())
            except InputError:
                raise failure from None
            console.say(
                "The run began under release 0.1.0, and keeps the model that it began with."
            )
            return earlier
        return self

    @cached_property
    def data(self) -> Manifest:
        """The first data set, which tells the model its inputs and classes."""
        if self._prepared:
            return Manifest.load(self._prepared)
        hide_pytorch()
        return self._prepare(self.job.by_data_set()[0])

    @cached_property
    def data_sets(self) -> list[Manifest]:
        manifests = [self.data]
        for job in self.job.by_data_set()[1:]:
            manifests.append(self._prepare(job))
            names = manifests[-1].label_names
            is_unsure = manifests[-1].lacks_names or self.data.lacks_names
            if self.job.is_data_parallel and (names != self.data.label_names or is_unsure):
                raise job.error(
                    "data.train",
                    f'data set "{job.data.name}" has the classes {names}, and '
                    f'"{self.job.data.name}" has {self.data.label_names}; give each [[data]] the '
                    "same label_names",
                )
        return manifests

    def data_of(self, job: Job) -> Manifest:
        """`job` is one of `by_model` or `by_data_set`."""
        index = [owner.data.name for owner in self.job.by_data_set()].index(job.data.name)
        return self.data_sets[index] if index else self.data

    @cached_property
    def models(self) -> list[ModelSource]:
        return [self._open(job) for job in self.job.by_model()]

    @property
    def model(self) -> ModelSource:
        """The last one, which is the job's product."""
        return self.models[-1]

    def digest(self) -> str:
        """Equal digests compile to equal bundles."""
        fetching = ["fetch"] * self.fetch_weights
        return cache.digest([self.job.settings, self.sources_digest(), *fetching])

    def sources_digest(self) -> str:
        splits = [data.splits for data in self.data_sets]
        return cache.digest([*(model.digest() for model in self.models), *splits])

    def plan(self, *options: str) -> str:
        """A large model is planned from its shapes, unless the plan is to say what is fetched."""
        job = self.job
        is_large = not job.models and hub.is_huggingface(job) and size.estimate(job).is_large
        inputs = self.shapes_only() if is_large and not self.fetch_weights else self
        return inputs.compile("--plan", *options)

    def compile(self, *options: str) -> str:
        """Runs `neb-compile`, and returns what it prints."""
        if not any(option.startswith("--from") for option in options):
            return self._compile(*options)
        printed = []
        self.fitting(lambda inputs: printed.append(inputs._compile(*options)))
        return printed[-1]

    def call_compiler(self, *options: str) -> str:
        """The same for what needs only the model."""
        try:
            return tools.run(
                "neb-compile", *self.job.arguments(), *self._export_options(), *options
            )
        except InputError as failure:
            raise InputError(self._naming_sources(str(failure))) from None

    def has_unpublished_shards(self) -> bool:
        """Whether some weights can be fetched only from a copy of their folder."""
        return any(model.shards and not hub.commit(job) for job, model in self._exports())

    def download_share(self, plan: Mapping[str, Any], cloud: str) -> list[Path]:
        """Gets the shards that hold a cloud's weights, and returns their folders."""
        own = [it for it in plan["clouds"] if it["name"] == cloud]
        names = {name for it in own for kind in ("trained", "frozen") for name in it[kind]["names"]}
        folders = []
        for job, model in self._exports():
            if model.shards:
                prefix = f"{job.model.name}/" if self.job.models else ""
                sources = model.weights.sources.items()
                held = (source for name, source in sources if prefix + name in names)
                model.shards.download({it.shard.name for it in held if isinstance(it, Stored)})
                folders.append(model.shards.folder)
        return folders

    def _compile(self, *options: str) -> str:
        options = (*self._data_options(), *options, *["--fetch-weights"] * self.fetch_weights)
        if not self._has_announced:
            self._has_announced = True
            for job, model in self._exports():
                model.record.announce(job.model.source)
        if "--plan" not in options:
            self._download(next((it for it in options if it.startswith("--cloud=")), None))
            options = (*options, f"--origin={SourceNote.of(self.job, self.models)}")
        return self.call_compiler(*options)

    def _download(self, cloud_option: str | None) -> None:
        """Gets the shards that the compiler will read."""
        for job, model in self._exports():
            if not model.shards or model.shards.are_here():
                continue
            # With a single file here, each cloud can download and check its own tensors alone.
            if len(model.shards.files) == 1 or job.settings["model"].get("low_rank_split"):
                model.shards.download()
            elif self.fetch_weights:
                continue
            elif cloud_option:
                plan = json.loads(self.call_compiler(*self._data_options(), "--plan", "--json"))
                self.download_share(plan, cloud_option.removeprefix("--cloud="))
            else:
                model.shards.download()

    def _prepare(self, job: Job) -> Manifest:
        return self._stored.get(job.data.name) or prepare_cached(job)

    def _naming_sources(self, message: str) -> str:
        """The compiler names the exported file, which the user has never seen."""
        for job, model in self._exports():
            message = message.replace(str(model.graph), f'model "{job.model.source}"')
        return message

    def _open(self, job: Job) -> ModelSource:
        if hub.is_huggingface(job):
            manifest = None if job.model.task in PARTS else self.data_of(job)
            return StartingModel(job, manifest, self._making)
        from nebula.models.onnx_file import OnnxFile

        return OnnxFile(job)

    def _exports(self) -> list[tuple[Job, StartingModel]]:
        jobs = self.job.by_model()
        if not any(map(hub.is_huggingface, jobs)):
            return []
        pairs = zip(jobs, self.models, strict=True)
        return [(job, model) for job, model in pairs if isinstance(model, StartingModel)]

    def _export_options(self) -> list[str]:
        options = []
        for job, model in self._exports():
            values: dict[str, object] = {"onnx": model.graph, "hub": hub.repository(job)}
            values["checkpoint"] = model.shards and model.shards.folder
            name = f"{job.model.name}=" if self.job.models else ""
            options += [f"--{key}={name}{value}" for key, value in values.items() if value]
        return options

    def _data_options(self) -> list[str]:
        if not self.job.data_sets:
            return [f"--data={self.data.folder}"]
        names = (job.data.name for job in self.job.by_data_set())
        return [
            f"--set={prepared_override(name, data.folder)}"
            for name, data in zip(names, self.data_sets, strict=True)
        ]
