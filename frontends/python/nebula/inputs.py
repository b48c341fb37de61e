"""A job's model and data, turned into the ONNX and tensor files that the compiler takes."""

from functools import cached_property
from pathlib import Path

from nebula import cache, tools
from nebula.data.manifest import Manifest
from nebula.data.tokenizer import hide_pytorch
from nebula.job import Job
from nebula.models import hollow, hub
from nebula.models.source import ModelSource
from nebula.tasks.preparation import prepare_cached


class Inputs:
    """Each part is made when it is first needed, or found in the cache."""

    def __init__(self, job: Job, prepared: Path | None = None) -> None:
        self.job = job
        self._prepared = prepared

    @cached_property
    def data(self) -> Manifest:
        if self._prepared:
            return Manifest.load(self._prepared)
        hide_pytorch()
        return prepare_cached(self.job)

    @cached_property
    def model(self) -> ModelSource:
        if hub.is_huggingface(self.job):
            from nebula.models.huggingface import HuggingFaceModel

            return HuggingFaceModel(self.job, self.data)
        from nebula.models.onnx_file import OnnxFile

        return OnnxFile(self.job)

    def digest(self) -> str:
        """Equal digests compile to equal bundles."""
        return cache.digest([self.job.settings, self.model.digest(), self.data.splits])

    def plan(self, *options: str) -> str:
        """A large model is planned from its shapes, and its weights are not even fetched."""
        is_large = hub.is_huggingface(self.job) and hollow.is_large(self.job)
        graph = hollow.graph(self.job, self.data) if is_large else None
        return self.compile("--plan", *options, graph=graph)

    def compile(self, *options: str, graph: Path | None = None) -> str:
        """Runs `neb-compile`, and returns what it prints."""
        files = [f"--data={self.data.folder}"]
        if hub.is_huggingface(self.job):
            files.append(f"--onnx={graph or self.model.graph}")
        return tools.run("neb-compile", *self.job.arguments(), *files, *options)
