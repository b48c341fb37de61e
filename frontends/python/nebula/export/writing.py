"""Finds a checkpoint, checks it against the job's model, stages the files and installs them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nebula import console
from nebula.export import adapter, checkpoint, folders, huggingface, onnx_model, text_settings
from nebula.export.origin import Origin
from nebula.export.record import Record
from nebula.export.verification import TrainedModel, verify
from nebula.export.watch import Watch
from nebula.job import Job
from nebula.models import hub

_MODEL, _ADAPTER = "model", "adapter"


def write(
    job: Job,
    runs: Sequence[Path],
    out: Path,
    *,
    step: int | None = None,
    data: Path | None = None,
    owns_folder: bool = False,
) -> int:
    """Writes out/model/, and out/adapter/ if LoRA trained a Hugging Face model. Returns the step.

    `runs` are the clouds' folders. `data` is prepared data, for a run that did not record its own.
    An earlier export gives way if it is of the same run, or if the caller `owns_folder`.
    """
    found, watch = checkpoint.find(job, runs, step), Watch()
    watch.add(found.files())
    origin = Origin(found, data)
    models = verify(job, found, origin, watch)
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
        with watch.reading(), console.working("Writing the model"):
            adapters = write_models(job, models, staged)
            head = huggingface.head_settings(last) if Path(_ADAPTER) in adapters else None
            record = replace(record, head=head, has_adapter=bool(adapters))
        # The model comes last, so that its record vouches for the adapter too.
        replacements = [
            folders.Replacement(staged / n, out / n, record) for n in (_ADAPTER, _MODEL)
        ]
        for replacement in replacements:
            replacement.check(None if owns_folder else {found.plan_hash, *origin.earlier_plans})
        for replacement in reversed(replacements):
            replacement.withdraw()
        for replacement in replacements:
            replacement.install()
    for folder in adapters:
        console.say(f"The PEFT adapter is in {out / folder}")
    return found.step


def is_written(out: Path, plan_hash: str, step: int) -> bool:
    """Whether `out` holds all of the export of that step."""
    record = Record.load(out / _MODEL)
    names = [_MODEL, _ADAPTER] if record and record.has_adapter else [_MODEL]
    are_whole = all(folders.is_whole(out / name, plan_hash, step) for name in names)
    return are_whole and not folders.was_cut_short(out)


def write_models(job: Job, models: Sequence[TrainedModel], out: Path) -> list[Path]:
    """Fills model/, and adapter/ in the same layout. Returns the adapters' folders within `out`."""
    adapters = []
    for model in reversed(models):  # The last one's folder holds those of the others.
        folder = job.folder_of(model.job.model)
        _write_model(model, out / _MODEL / folder)
        if adapter.write(model, out / _ADAPTER / folder):
            adapters.append(_ADAPTER / folder)
    return adapters


def _write_model(model: TrainedModel, out: Path) -> None:
    out.mkdir()
    is_huggingface = hub.is_huggingface(model.job)
    # No class of transformers has the structure that the low-rank split leaves.
    if is_huggingface and not model.weights.split:
        huggingface.write(model, out)
    else:
        onnx_model.write(model, out)
    text_settings.write(model, out)
