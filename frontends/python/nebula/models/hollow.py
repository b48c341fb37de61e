"""A Hugging Face model's graph without its weights, to plan a model too large to load."""

import gc
import json
from pathlib import Path

from nebula import cache, console, processes
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.models import heads, hub, source_head
from nebula.models.source import GRAPH_FILE
from nebula.models.start_record import StartRecord
from nebula.tasks import task_of

# Raise this when the same model would export differently, so that caches are not reused.
_REVISION = 2
_MOST_PARAMETERS_TO_LOAD = 5e8
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "dim")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "encoder_layers")


def is_large(job: Job) -> bool:
    """Judges by the usual twelve square matrices a block, without importing PyTorch."""
    try:
        config = json.loads((hub.description_folder(job) / "config.json").read_bytes())
        width = next(config[key] for key in _WIDTH_KEYS if key in config)
        depth = next(config[key] for key in _DEPTH_KEYS if key in config)
        return bool(12 * width**2 * depth > _MOST_PARAMETERS_TO_LOAD)
    except (ValueError, TypeError, StopIteration):
        return False  # Loading the model says what is wrong with it.


def graph(job: Job, manifest: Manifest) -> Path:
    """An ONNX file in which every weight has its true shape and reads as zeros."""
    task, source = task_of(job), hub.description_folder(job)
    head = heads.choose(job, manifest)
    key = [
        _REVISION,
        hub.description_digest(source),
        job.model.task,
        job.model.init,
        head.settings,
        task.graph_inputs(manifest),
    ]

    def export(out: Path) -> None:
        with console.working(f"Tracing the shapes of {job.model.source}"):
            processes.call_isolated(_export, job, manifest, head, source, out)

    return cache.entry("shapes", key, export) / GRAPH_FILE


def record(job: Job, manifest: Manifest) -> StartRecord:
    """What loading the model would say of its head, if config.json is true to the weights."""
    expected = StartRecord()
    if source_head.kind(heads.read_config(job)):
        expected.remark_on(heads.choose(job, manifest))
    elif job.model.init != "random" and source_head.kind_of(task_of(job).auto_class):
        expected.notes.append(heads.absence_note(job))
    return expected


def _export(job: Job, manifest: Manifest, head: heads.Head, source: Path, out: Path) -> None:
    gc.disable()  # This process is short, and would spend a tenth of it looking for garbage.
    from nebula.models import pytorch_hollow

    pytorch_hollow.export(job, manifest, head, source, out)
