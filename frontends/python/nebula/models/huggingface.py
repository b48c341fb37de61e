"""A Hugging Face model: exported to ONNX once, and written back without PyTorch."""

import shutil
import sys
from functools import partial
from pathlib import Path

from safetensors import safe_open

from nebula import cache, console, processes
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.models import hub, tensor_layout
from nebula.models.source import GRAPH_FILE, WEIGHTS_FILE, copy_tokenizer
from nebula.models.trained_weights import TrainedWeights
from nebula.tasks import PARTS, task_of

# Raise this when the same model would export differently, so that caches are not reused.
_REVISION = 1


class HuggingFaceModel:
    def __init__(self, job: Job, manifest: Manifest | None) -> None:
        """The graph of a `Part` does not depend on the data, and takes no manifest."""
        self._job = job
        source = hub.description_folder(job)
        key = [
            _REVISION,
            hub.description_digest(source),
            None if job.model.init == "random" else hub.fetch_weights(job),
            job.model.task,
            job.train.seed,
            *_graph_key(job, manifest),
        ]
        self._folder = cache.entry("models", key, lambda out: _export(job, manifest, source, out))

    @property
    def graph(self) -> Path:
        return self._folder / GRAPH_FILE

    def digest(self) -> str:
        return self._folder.name

    def write(self, trained: TrainedWeights, out: Path) -> None:
        if trained.split:
            # No class of transformers has this structure.
            from nebula.models.onnx_file import OnnxFile

            OnnxFile(self._job, self.graph).write(trained, out)
            copy_tokenizer(self._folder, out)
        else:
            self._write_folder(trained, out)

    def _write_folder(self, trained: TrainedWeights, out: Path) -> None:
        """Patches a copy of the starting weights, so only one tensor is in memory at a time."""
        for file in self._folder.iterdir():
            if file != self.graph:
                shutil.copyfile(file, out / file.name)
        extents = tensor_layout.extents(out / WEIGHTS_FILE)
        trained.check_names(extents)
        original = safe_open(self._folder / WEIGHTS_FILE, "numpy")
        with original, (out / WEIGHTS_FILE).open("r+b") as stream:
            for name, extent in extents.items():
                if name in trained:
                    values = trained.value(name, extent.shape, partial(original.get_tensor, name))
                    stream.seek(extent.offset)
                    stream.write(values.astype("<f4", copy=False).tobytes())


def _graph_key(job: Job, manifest: Manifest | None) -> list[object]:
    if not manifest:
        return PARTS[job.model.task or ""].graph_key(job)
    return [task_of(job).model_config(manifest), task_of(job).graph_inputs(manifest)]


def _export(job: Job, manifest: Manifest | None, source: Path, out: Path) -> None:
    with console.working(f"Exporting {job.model.source} to ONNX"):
        if sys.modules.get("torch"):
            _export_with_pytorch(job, manifest, source, out)
        else:
            # Imported here, PyTorch would hold its memory for as long as training lasts.
            processes.call_isolated(_export_with_pytorch, job, manifest, source, out)
    copy_tokenizer(source, out)
    if (generation := source / "generation_config.json").is_file():
        shutil.copyfile(generation, out / generation.name)


def _export_with_pytorch(job: Job, manifest: Manifest | None, source: Path, out: Path) -> None:
    from nebula.models import pytorch_loading
    from nebula.networks import loading

    if manifest:
        pytorch_loading.export(job, manifest, source, out)
    else:
        loading.export(PARTS[job.model.task or ""].network(), job, source, out)
