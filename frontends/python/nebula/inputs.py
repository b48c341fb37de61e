"""A job's model and data, turned into the ONNX and tensor files that the compiler takes."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from nebula import cache, console, tools
from nebula.data.manifest import Manifest
from nebula.data.tokenizer import hide_pytorch
from nebula.errors import InputError
from nebula.job import Job, prepared_override
from nebula.models import hollow, hub
from nebula.models.source import ModelSource
from nebula.models.source_note import SourceNote
from nebula.models.starting_model import StartingModel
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
    ) -> None:
        """`stored` holds the data that a run began with, by the name of each data set."""
        if prepared and job.data_sets:
            raise InputError("the job has several data sets; write --data NAME=DATA for each")
        check_parts(job)
        self.job = job
        self._prepared = prepared
        self._stored = stored or {}
        self._is_first_release = False
        self._has_announced = False

    def first_release(self) -> "Inputs":
        """The same data with the starting models of release 0.1.0, for a run that it began."""
        earlier = Inputs(self.job, self._prepared, stored=self._stored)
        earlier._is_first_release = True
        return earlier

    def fitting(self, check: Callable[["Inputs"], object]) -> "Inputs":
        """The inputs that a stored run began with: those for which `check` raises no error."""
        try:
            check(self)
        except InputError as failure:
            if self._is_first_release or not any(map(hub.is_huggingface, self.job.by_model())):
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
        return cache.digest([self.job.settings, self.sources_digest()])

    def sources_digest(self) -> str:
        splits = [data.splits for data in self.data_sets]
        return cache.digest([*(model.digest() for model in self.models), *splits])

    def plan(self, *options: str) -> str:
        """A large model is planned from its shapes, and its weights are not even fetched."""
        is_large = (
            not self.job.models and hub.is_huggingface(self.job) and hollow.is_large(self.job)
        )
        if not is_large:
            return self.compile("--plan", *options)
        graph = hollow.graph(self.job, self.data)
        hollow.record(self.job, self.data).announce(self.job.model.source)
        return self.compile("--plan", *options, graph=graph)

    def compile(self, *options: str, graph: Path | None = None) -> str:
        """Runs `neb-compile`, and returns what it prints."""
        if not any(option.startswith("--from") for option in options):
            return self._compile(*options, graph=graph)
        printed = []
        self.fitting(lambda inputs: printed.append(inputs._compile(*options, graph=graph)))
        return printed[-1]

    def call_compiler(self, *options: str, graph: Path | None = None) -> str:
        """The same for what needs only the model."""
        exports = [f"--onnx={graph}"] if graph else self._export_options()
        try:
            return tools.run("neb-compile", *self.job.arguments(), *exports, *options)
        except InputError as failure:
            raise InputError(self._naming_sources(str(failure), graph)) from None

    def _compile(self, *options: str, graph: Path | None) -> str:
        data = self._data_options()
        if not graph and not self._has_announced:
            self._has_announced = True
            for job, model in self._exports():
                model.record.announce(job.model.source)
        if "--plan" not in options:
            options = (*options, f"--origin={SourceNote.of(self.job, self.models)}")
        return self.call_compiler(*data, *options, graph=graph)

    def _prepare(self, job: Job) -> Manifest:
        return self._stored.get(job.data.name) or prepare_cached(job)

    def _naming_sources(self, message: str, graph: Path | None) -> str:
        """The compiler names the exported file, which the user has never seen."""
        files = [(self.job, graph)] if graph else [(j, model.graph) for j, model in self._exports()]
        for job, file in files:
            message = message.replace(str(file), f'model "{job.model.source}"')
        return message

    def _open(self, job: Job) -> ModelSource:
        if hub.is_huggingface(job):
            manifest = None if job.model.task in PARTS else self.data_of(job)
            return StartingModel(job, manifest, self._is_first_release)
        from nebula.models.onnx_file import OnnxFile

        return OnnxFile(job)

    def _exports(self) -> list[tuple[Job, StartingModel]]:
        jobs = self.job.by_model()
        if not any(map(hub.is_huggingface, jobs)):
            return []
        pairs = zip(jobs, self.models, strict=True)
        return [(job, model) for job, model in pairs if isinstance(model, StartingModel)]

    def _export_options(self) -> list[str]:
        return [
            f"--onnx={job.model.name}={model.graph}" if self.job.models else f"--onnx={model.graph}"
            for job, model in self._exports()
        ]

    def _data_options(self) -> list[str]:
        if not self.job.data_sets:
            return [f"--data={self.data.folder}"]
        names = (job.data.name for job in self.job.by_data_set())
        return [
            f"--set={prepared_override(name, data.folder)}"
            for name, data in zip(names, self.data_sets, strict=True)
        ]
