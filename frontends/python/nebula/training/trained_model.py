"""Writes DIR/model/ from a checkpoint, and DIR/adapter/ if LoRA trained a Hugging Face model."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nebula import console
from nebula.data.tokenizer import tokenizer_folder
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.models import hub, peft_adapter
from nebula.models.source import GRAPH_FILE, ModelSource, copy_tokenizer
from nebula.models.trained_weights import TrainedWeights
from nebula.tasks.preparation import is_text
from nebula.training.checkpoints import Checkpoint
from nebula.training.folder import write_json

_VERSION = 1
_ORIGIN_FILE = "nebula.json"


def write(inputs: Inputs, checkpoint: Checkpoint, out: Path) -> None:
    """Of several models, the last is model/ itself and the others are folders in it."""
    job = inputs.job.by_model()[-1]
    weights = checkpoint.of_model(job.model.name) if inputs.job.models else checkpoint.weights
    trained = TrainedWeights(job, weights)
    origin = {"version": _VERSION, "plan_hash": checkpoint.plan_hash, "step": checkpoint.step}
    with _replacing(out / "model", origin) as folder:
        _write_model(job, inputs.model, trained, folder)
        if (folder / GRAPH_FILE).exists() and is_text(job):
            origin["label_names"] = inputs.data_of(job).label_names
        _write_producers(inputs, checkpoint, folder)

    # An adapter is of no use without the weights that it adapts.
    if job.model.lora and hub.is_huggingface(job) and job.model.init != "random":
        if obstacle := peft_adapter.obstacle(trained):
            console.warn(f"only the merged model is written, and no PEFT adapter: {obstacle}")
        else:
            with _replacing(out / "adapter", origin) as folder:
                peft_adapter.write(job, trained, out / "model", folder)
            console.say(f"The PEFT adapter is in {out / 'adapter'}")


def _write_model(job: Job, source: ModelSource, trained: TrainedWeights, folder: Path) -> None:
    source.write(trained, folder)
    if not hub.is_huggingface(job) and is_text(job):
        copy_tokenizer(tokenizer_folder(job), folder)


def _write_producers(inputs: Inputs, checkpoint: Checkpoint, root: Path) -> None:
    for job, source in zip(inputs.job.by_model()[:-1], inputs.models[:-1], strict=True):
        name, cloud = job.model.name, job.model.cloud or ""
        step = checkpoint.behind.get(cloud, checkpoint.step)
        if not step:
            console.warn(f'model "{name}" is left out: there are no weights of cloud "{cloud}"')
            continue
        if step < checkpoint.step:
            console.warn(f'model "{name}" is that of step {step}: cloud "{cloud}" has no later one')
        (folder := root / inputs.job.folder_of(job.model)).mkdir()
        _write_model(job, source, TrainedWeights(job, checkpoint.of_model(name)), folder)


@contextmanager
def _replacing(target: Path, origin: dict[str, Any]) -> Iterator[Path]:
    """Yields a folder to fill. It appears whole, and replaces only an export of the same job."""
    if target.exists() and _plan_hash(target) != origin["plan_hash"]:
        raise InputError(f"{target} holds another model; choose another --out folder, or remove it")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "new")
        partial.mkdir()
        yield partial
        write_json(partial / _ORIGIN_FILE, origin)
        if target.exists():
            target.rename(Path(scratch, "old"))
        partial.rename(target)


def _plan_hash(folder: Path) -> str | None:
    try:
        return json.loads((folder / _ORIGIN_FILE).read_bytes())["plan_hash"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
