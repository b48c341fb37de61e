"""Builds the PyTorch model that a job starts from, and exports it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from nebula.data.manifest import Manifest
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import pytorch_export
from nebula.tasks import task_of

# Both of PyTorch's exporters lose the dropout inside fused attention.
OPTIONS = {"dtype": torch.float32, "attn_implementation": "eager"}


@dataclass(frozen=True)
class Loaded:
    model: Any
    fresh: Sequence[str]  # Names of weights that the source lacks.


def export(job: Job, manifest: Manifest, source: Path, out: Path) -> None:
    """Fills `out` with the job's starting model, as a Hugging Face folder with an ONNX graph."""
    task = task_of(job)
    loaded = load(job, task.auto_class, task.model_config(manifest), source)
    signature = pytorch_export.Signature(task.graph_inputs(manifest), task.logits)
    save(job, loaded.model, signature, out, loaded.fresh)


def load(job: Job, class_name: str, settings: Mapping[str, Any], source: Path) -> Loaded:
    transformers.utils.logging.disable_progress_bar()
    try:
        return _load(job, class_name, settings, source)
    except Exception as failure:  # transformers has no exception type of its own.
        cause = str(failure).strip().partition("\n")[0]
        raise job.error(
            "model.source", f'cannot load "{job.model.source}" for {job.model.task}: {cause}'
        ) from failure


def save(
    job: Job,
    model: Any,
    signature: pytorch_export.Signature,
    out: Path,
    fresh: Sequence[str],
    frozen: Collection[str] = (),
) -> None:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(out)
    try:
        pytorch_export.export(model, signature, out, {"nebula.fresh_weights": fresh}, frozen)
    except InputError as failure:
        raise job.error("model.source", str(failure)) from failure


def _load(job: Job, class_name: str, settings: Mapping[str, Any], source: Path) -> Loaded:
    auto_class = getattr(transformers, class_name)
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **settings)
    torch.manual_seed(job.train.seed)
    if job.model.init == "random":
        return Loaded(auto_class.from_config(config, trust_remote_code=False, **OPTIONS), [])

    model, report = auto_class.from_pretrained(
        source,
        config=config,
        trust_remote_code=False,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **OPTIONS,
    )
    resized = {name for name, *_ in report["mismatched_keys"]}
    if in_body := sorted(resized - set(head_weights(model))):
        raise ValueError(f"the shape of {in_body[0]} in the weights does not fit config.json")
    weights = dict(model.named_parameters()).keys()
    fresh = sorted((resized | set(report["missing_keys"])) & weights)
    if 2 * len(fresh) > len(weights):
        raise ValueError(f"its files lack most weights of {type(model).__name__}, as {fresh[0]}")
    return Loaded(model, fresh)


def head_weights(model: Any) -> list[str]:
    """The weights that the task's class adds to the family's base model."""
    body = {id(weight) for weight in model.base_model.parameters()}
    return [name for name, weight in model.named_parameters() if id(weight) not in body]
