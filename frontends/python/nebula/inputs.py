"""A job's model and data, turned into the ONNX and tensor files that the compiler takes."""

from functools import cached_property
from pathlib import Path

from nebula import cache, tools
from nebula.data.manifest import Manifest
from nebula.data.tokenizer import hide_pytorch
from nebula.errors import InputError
from nebula.job import Job, prepared_override
from nebula.models import hollow, hub
from nebula.models.source import ModelSource
from nebula.tasks import PARTS, check_parts
from nebula.tasks.preparation import prepare_cached


class Inputs:
    """Each part is made when it is first needed, or found in the cache."""

    def __init__(self, job: Job, prepared: Path | None = None) -> None:
        if prepared and job.data_sets:
            raise InputError("the job has several data sets; write --data NAME=DATA for each")
        check_parts(job)
        self.job = job
        self._prepared = prepared

    @cached_property
    def data(self) -> Manifest:
        """The first data set, which tells the model its inputs and classes."""
        if self._prepared:
            return Manifest.load(self._prepared)
        hide_pytorch()
        return prepare_cached(self.job.by_data_set()[0])

    @cached_property
    def data_sets(self) -> list[Manifest]:
        manifests = [self.data]
        for job in self.job.by_data_set()[1:]:
            manifests.append(prepare_cached(job))
            names = manifests[-1].label_names
            if self.job.is_data_parallel and names != self.data.label_names:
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
        graph = hollow.graph(self.job, self.data) if is_large else None
        return self.compile("--plan", *options, graph=graph)

    def compile(self, *options: str, graph: Path | None = None) -> str:
        """Runs `neb-compile`, and returns what it prints."""
        return self.call_compiler(*self._data_options(), *options, graph=graph)

    def call_compiler(self, *options: str, graph: Path | None = None) -> str:
        """The same for what needs only the model."""
        exports = [f"--onnx={graph}"] if graph else self._export_options()
        return tools.run("neb-compile", *self.job.arguments(), *exports, *options)

    def _open(self, job: Job) -> ModelSource:
        if hub.is_huggingface(job):
            from nebula.models.huggingface import HuggingFaceModel

            return HuggingFaceModel(job, None if job.model.task in PARTS else self.data_of(job))
        from nebula.models.onnx_file import OnnxFile

        return OnnxFile(job)

    def _export_options(self) -> list[str]:
        options = []
        for index, job in enumerate(self.job.by_model()):
            if hub.is_huggingface(job):
                name = f"{job.model.name}=" if self.job.models else ""
                options.append(f"--onnx={name}{self.models[index].graph}")
        return options

    def _data_options(self) -> list[str]:
        if not self.job.data_sets:
            return [f"--data={self.data.folder}"]
        names = (job.data.name for job in self.job.by_data_set())
        return [
            f"--set={prepared_override(name, data.folder)}"
            for name, data in zip(names, self.data_sets, strict=True)
        ]
