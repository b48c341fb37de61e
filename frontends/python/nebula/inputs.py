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
from nebula.tasks.preparation import prepare_cached


class Inputs:
    """Each part is made when it is first needed, or found in the cache."""

    def __init__(self, job: Job, prepared: Path | None = None) -> None:
        if prepared and job.data_sets:
            raise InputError("the job has several data sets; write --data NAME=DATA for each")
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
            if (names := manifests[-1].label_names) != self.data.label_names:
                raise job.error(
                    "data.train",
                    f'data set "{job.data.name}" has the classes {names}, and '
                    f'"{self.job.data.name}" has {self.data.label_names}; give each [[data]] the '
                    "same label_names",
                )
        return manifests

    @cached_property
    def model(self) -> ModelSource:
        if hub.is_huggingface(self.job):
            from nebula.models.huggingface import HuggingFaceModel

            return HuggingFaceModel(self.job, self.data)
        from nebula.models.onnx_file import OnnxFile

        return OnnxFile(self.job)

    def digest(self) -> str:
        """Equal digests compile to equal bundles."""
        return cache.digest([self.job.settings, self.sources_digest()])

    def sources_digest(self) -> str:
        return cache.digest([self.model.digest(), *(data.splits for data in self.data_sets)])

    def plan(self, *options: str) -> str:
        """A large model is planned from its shapes, and its weights are not even fetched."""
        is_large = hub.is_huggingface(self.job) and hollow.is_large(self.job)
        graph = hollow.graph(self.job, self.data) if is_large else None
        return self.compile("--plan", *options, graph=graph)

    def compile(self, *options: str, graph: Path | None = None) -> str:
        """Runs `neb-compile`, and returns what it prints."""
        return self.call_compiler(*self._data_options(), *options, graph=graph)

    def call_compiler(self, *options: str, graph: Path | None = None) -> str:
        """The same for what needs only the model."""
        model = [f"--onnx={graph or self.model.graph}"] if hub.is_huggingface(self.job) else []
        return tools.run("neb-compile", *self.job.arguments(), *model, *options)

    def _data_options(self) -> list[str]:
        if not self.job.data_sets:
            return [f"--data={self.data.folder}"]
        names = (data.name for data in self.job.data_sets)
        return [
            f"--set={prepared_override(name, data.folder)}"
            for name, data in zip(names, self.data_sets, strict=True)
        ]
