"""Finds a checkpoint, checks it against the job's model, stages the files and installs them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nebula import console
from nebula.errors import InputError
from nebula.export import (
    adapter,
    checkpoint,
    folders,
    huggingface,
    onnx_model,
    scoring,
    text_settings,
)
from nebula.export.origin import Origin
from nebula.export.record import Record
from nebula.export.verification import TrainedModel, verify
from nebula.export.watch import Watch
from nebula.job import Job
from nebula.models import hub
from nebula.tasks import TASKS

_MODEL, _ADAPTER = "model", "adapter"


def write(
    job: Job,
    runs: Sequence[Path],
    out: Path,
    *,
    step: int | None = None,
    best: bool = False,
    data: Path | None = None,
    owns_folder: bool = False,
    adapter_only: bool = False,
    in_float32: bool = False,
) -> int:
    """Writes out/model/, and out/adapter/ if LoRA trained a Hugging Face model. Returns the step.

    `runs` are the clouds' folders. `data` is prepared data, for a run that did not record its own.
    With `best`, a job with train.keep_best gets its best step up to `step`.
    An earlier export gives way if it is of the same run, or if the caller `owns_folder`.
    """
    if adapter_only and not any(map(adapter.is_wanted, job.by_model())):
        raise job.error("model", "--adapter-only is for LoRA on a pretrained Hugging Face model")
    found, watch = checkpoint.find(job, runs, step), Watch()
    found = found.at_best() if best and job.train.keep_best else found
    watch.add(found.files())
    origin = Origin(found, data)
    models = verify(job, found, origin, watch, adapter_only)
    last = models[-1]
    record = Record(
        found.plan_hash,
        found.step,
        last.job.model.task,
        origin.sources.commits if origin.sources else {},
        last.class_names,
        last.facts,
    )

    with folders.staging(out) as staged:
        with watch.reading():
            dtype, scores = "F32" if in_float32 else None, None
            if not (adapter_only or job.models) and _is_folder(last):
                dtype, scores = scoring.judge(
                    last, partial(origin.evaluation_data, last.job), dtype
                )
            with console.working("Writing the adapter" if adapter_only else "Writing the model"):
                adapters = write_models(job, models, staged, dtype, adapter_only)
            if adapter_only and not adapters:
                raise InputError("there is no adapter to write; leave out --adapter-only")
            head = huggingface.head_settings(last) if Path(_ADAPTER) in adapters else None
            record = replace(record, head=head, has_adapter=bool(adapters), scores=scores)
        # The model comes last, so that its record vouches for the adapter too.
        names = [_ADAPTER] if adapter_only else [_ADAPTER, _MODEL]
        replacements = [folders.Replacement(staged / name, out / name, record) for name in names]
        for replacement in replacements:
            replacement.check(None if owns_folder else {found.plan_hash, *origin.earlier_plans})
        for replacement in reversed(replacements):
            replacement.withdraw()
        for replacement in replacements:
            replacement.install()
    for folder in adapters:
        console.say(f"The PEFT adapter is in {out / folder}")
    if not adapter_only:
        _say_which_base(models, scores)
    return found.step


def is_written(out: Path, plan_hash: str, step: int) -> bool:
    """Whether `out` holds all of the export of that step."""
    record = Record.load(out / _MODEL)
    names = [_MODEL, _ADAPTER] if record and record.has_adapter else [_MODEL]
    are_whole = all(folders.is_whole(out / name, plan_hash, step) for name in names)
    return are_whole and not folders.was_cut_short(out)


def write_models(
    job: Job,
    models: Sequence[TrainedModel],
    out: Path,
    dtype: str | None = "F32",
    adapter_only: bool = False,
) -> list[Path]:
    """Fills model/, and adapter/ in the same layout. Returns the adapters' folders within `out`.
    Without a `dtype`, each model has its source's."""
    adapters = []
    for model in reversed(models):  # The last one's folder holds those of the others.
        folder = job.folder_of(model.job.model)
        if not adapter_only:
            _write_model(model, out / _MODEL / folder, dtype)
        if adapter.write(model, out / _ADAPTER / folder):
            adapters.append(_ADAPTER / folder)
    return adapters


def _is_folder(model: TrainedModel) -> bool:
    # No class of transformers has the structure that the low-rank split leaves.
    return hub.is_huggingface(model.job) and not model.weights.split


def _write_model(model: TrainedModel, out: Path, dtype: str | None) -> None:
    out.mkdir()
    if _is_folder(model):
        huggingface.write(model, out, dtype or huggingface.source_type(model))
    else:
        onnx_model.write(model, out)
    text_settings.write(model, out)
    if _is_folder(model) and (task := TASKS.get(model.job.model.task or "")):
        task.write_beside(model.job, out)


def _say_which_base(models: Sequence[TrainedModel], scores: Mapping[str, Any] | None) -> None:
    if not (kinds := sorted({it.job.model.quantize for it in models if it.job.model.quantize})):
        return
    measured = "`nebula eval` gives them"
    if scores:
        listed = ", ".join(
            f"{name} {value:.4g}" for name, value in scores.items() if name != "rows"
        )
        measured = f"on the first {scores['rows']} evaluation rows they are {listed}"
    console.say(
        f"The run trained beside {' and '.join(kinds)} weights, but the model is written with the "
        f"source's own. So it has scores of its own: {measured}."
    )
