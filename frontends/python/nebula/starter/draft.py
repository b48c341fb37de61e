"""Drafts a job, and tries it on a sample of the data with the code that will prepare all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors import SafetensorError, safe_open

from nebula import console, hub_rows
from nebula.data.columns import Row, RowReader
from nebula.data.records import quote, quote_all
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub, pooling, size
from nebula.starter import files, memory, recipe, roles
from nebula.starter.job_text import Setting, Tables
from nebula.starter.survey import Sample
from nebula.tasks import screening, task_of
from nebula.tasks.causal_forms import Kind, kind_of
from nebula.tasks.preparation import check_readable, fetch_rows, is_text, make_setup
from nebula.tasks.task import Example, Setup

# Packed text fills any length, and longer rows cost more than they teach in a first run.
_PACKED_LENGTH = 256


def draft(given: Job) -> Tables:
    """`given` holds what the user has said, and the result holds that and the guesses."""
    fetch_rows(given)
    check_readable(given, "data.train", given.data.train)
    check_readable(given, "data.eval", given.data.eval)
    if not hub.is_huggingface(given):
        check_readable(given, "model.source", [Path(given.model.source)])
    return _for_text(given) if is_text(given) else _for_tensors(given)


def _for_text(given: Job) -> Tables:
    tokenizer = Tokenizer(given, tokenizer_folder(given))
    tasks = [given.model.task] if given.model.task else roles.tasks_of(tokenizer)
    chosen = roles.choose(given.data, tasks, is_embedder=pooling.is_described(tokenizer.folder))
    columns = chosen.columns
    job = replace(given, model=replace(given.model, task=chosen.task))
    is_mixed = chosen.task == "causal-lm" and chosen.by_name and _has_several_forms(job)
    if not is_mixed:
        job = replace(job, data=replace(job.data, text=columns.text, label=columns.label))
    setup, rows = _read(make_setup(job, tokenizer))
    is_packed = chosen.task == "causal-lm" and all(kind_of(r) is Kind.TEXT for r in rows.items)
    if is_packed:
        setup = replace(setup, max_length=min(setup.max_length, _PACKED_LENGTH))
    examples = list(task_of(job).encode(screening.usable_rows(rows.items, setup), setup))
    if not examples:
        raise job.error("data.train", f"no row is left to train on with {columns}")

    how = "by its name" if chosen.by_name else "by what it holds"
    unused = f"; not used: {quote_all(chosen.unused, 6)}" if chosen.unused else ""
    classes = setup.classes.names
    listed = f"; {len(classes):,} classes: {quote_all(classes, 6)}" if classes else ""
    evaluation, share = _evaluation(job, rows.total, setup)
    forms = " of several forms, each found by its columns" if is_mixed else ""
    data = [Setting("train", job.data.train, f"{rows.total:,} rows{forms}"), *evaluation]
    if name := job.data.dataset:
        data = [
            *_naming_splits(data),
            Setting("dataset", Path(name) if Path(name).is_absolute() else name),
        ]
        data += [Setting("subset", job.data.subset)] if job.data.subset else []
    if not is_mixed:
        why = ("as given" if given.data.text else how) + unused
        data.append(Setting("text", columns.text, why))
    if columns.label and not is_mixed:
        data.append(
            Setting("label", columns.label, ("as given" if given.data.label else how) + listed)
        )
    if is_packed:
        data.append(Setting("max_length", setup.max_length, "tokens; the text is cut into rows"))
    else:
        data.append(recipe.length("max_length", _lengths(examples), setup.max_length))
    if "max_target_length" in task_of(job).options:
        limit = min(setup.max_length, tokenizer.target_position_limit or setup.max_length)
        data.append(recipe.length("max_target_length", _lengths(examples, "labels"), limit))
    data += [Setting(key, value) for key, value in _passed_on(job).items()]

    count = max(1, round(len(examples) * rows.total / len(rows.items) * (1 - share)))
    schedule = recipe.schedule(count, fmean(_lengths(examples)), is_evaluated=bool(evaluation))
    objective = Setting("task", chosen.task, "as given" if given.model.task else chosen.reason)
    return _tables(job, objective, data, schedule, tokenizer.config)


def _naming_splits(settings: Sequence[Setting]) -> Iterator[Setting]:
    for it in settings:
        yield (
            replace(it, value=list(map(hub_rows.split_of, it.value)))
            if isinstance(it.value, list)
            else it
        )


def _has_several_forms(job: Job) -> bool:
    """Columns that a job names must be in all of its rows."""
    rows = _rows(job, [*job.data.train, *job.data.eval])
    return len({(row.text[0].column, row.label.column) for row in rows}) > 1


def _for_tensors(job: Job) -> Tables:
    if job.data.text or job.data.label or _passed_on(job):
        raise job.error("data.train", "holds tensors, but options such as --label are for text")
    found = [_labels_of(path) for path in job.data.train]
    rows, (dtype, shape) = sum(shape[0] for _, shape in found), found[0]
    is_real = "F" in dtype
    reason = f"the labels are {'real numbers' if is_real else 'integers'}"
    if job.model.task:
        objective = Setting("task", job.model.task, "as given")
    elif not hub.is_huggingface(job):
        objective = Setting("loss", "mse" if is_real else "cross_entropy", reason)
    elif is_real or len(shape) == 1:
        objective = Setting("task", "regression" if is_real else "classification", reason)
    else:
        raise job.error("data.train", "labels for each token suit several tasks; give --task")
    if hub.is_huggingface(job):
        hub.description_folder(job)
    evaluation, share = _evaluation(job, rows, None)
    data = [Setting("train", job.data.train, f"{rows:,} rows"), *evaluation]
    schedule = recipe.schedule(round(rows * (1 - share)), 0, is_evaluated=bool(evaluation))
    return _tables(job, objective, data, schedule, None)


def _passed_on(job: Job) -> dict[str, object]:
    """What the user has said of things that are never guessed."""
    keys = ("encoding", "skip_broken_rows", "unlabelled", "source_language", "target_language")
    return {key: value for key in keys if (value := getattr(job.data, key)) is not None}


def _labels_of(path: Path) -> tuple[str, list[int]]:
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            labels = file.get_slice("labels") if "labels" in names else None
            if labels and labels.get_shape() and labels.get_shape()[0]:
                return labels.get_dtype(), labels.get_shape()
    except SafetensorError as failure:
        raise InputError(f"{path}: this is no safetensors file ({failure})") from None
    raise InputError(f'{path}: needs a tensor "labels" with rows; it has {quote_all(names)}')


def _tables(
    job: Job, objective: Setting, data: list[Setting], schedule: list[Setting], config: object
) -> Tables:
    source = Path(job.model.source)
    model = [Setting("source", source if source.is_absolute() else job.model.source), objective]
    if name := job.model.tokenizer:
        model.append(Setting("tokenizer", Path(name) if Path(name).is_absolute() else name))
    is_fresh = hub.is_huggingface(job) and source.is_absolute() and not _has_weights(job)
    if is_fresh:
        model.append(Setting("init", "random", "the folder holds no weights"))
    known = size.estimate(job) if hub.is_huggingface(job) and not is_fresh else size.Size()
    savings = memory.settings(known, memory.of_machine(), wants_lora=bool(job.model.lora))
    model += savings
    rate = recipe.learning_rate(config, is_fresh=is_fresh, has_lora=bool(savings))
    if job.model.task == "preference":
        rate = recipe.preference_rate(has_lora=bool(savings))
    return {"model": model, "data": data, "train": [*schedule[:2], rate, *schedule[2:]]}


def _has_weights(job: Job) -> bool:
    return bool(hub.weight_files(hub.description_folder(job)))


def _rows(job: Job, paths: Sequence[Path]) -> Iterator[Row]:
    task = task_of(job)
    return (row for row in RowReader(job, task.usual_columns).rows(paths) if not task.is_empty(row))


def _read(setup: Setup) -> tuple[Setup, Sample[Row]]:
    """Finds the classes in all rows, since a sample would miss the rare ones."""
    job, task = setup.job, task_of(setup.job)
    classes = screening.training_classes(_rows(job, job.data.train), setup)
    sample = Sample(r for r in _rows(job, job.data.train) if not classes.is_unlabelled(r.label))
    if not sample.items:
        raise InputError(
            f"{job.data.train[0]}: no row has text in {quote_all(job.data.text or ())}"
        )
    if "label_names" in task.options and len(classes.names) < 2:
        raise InputError(
            f"{job.data.train[0]}: training needs two classes or more, and the column "
            f"{quote(job.data.label)} has only {quote_all(classes.names)}; try --label"
        )
    for note in setup.tally.notes():
        console.warn(note)
    return replace(setup, classes=classes), sample


def _evaluation(job: Job, rows: int, setup: Setup | None) -> tuple[list[Setting], float]:
    """The key that says what to score on, if any, and the share of `rows` that it takes."""
    if job.data.eval:
        return [Setting("eval", job.data.eval, f"{_count(job.data.eval, setup):,} rows")], 0
    if not job.data.dataset and (beside := files.evaluation_files(job.data.train)):
        try:
            return [Setting("eval", beside, f"{_count(beside, setup):,} rows; by its name")], 0
        except InputError as failure:
            console.warn(f"not scoring on {beside[0].name}: {failure}")
    if share := recipe.held_out_share(rows):
        why = f"holds out {max(1, round(share * rows)):,} of them, to score the model on"
        return [Setting("eval_fraction", share, why)], share
    console.warn(f"{rows} rows are too few to hold any out, so the model will not be scored")
    return [], 0


def _count(paths: Sequence[Path], setup: Setup | None) -> int:
    """The rows of files to evaluate on, which have to suit the job."""
    if setup is None:
        return sum(_labels_of(path)[1][0] for path in paths)
    task, sample = task_of(setup.job), Sample[Row]()
    for row in _rows(setup.job, paths):
        sample.add(row)
        for cell in task.class_cells(row):
            if not setup.classes.is_unlabelled(cell):
                setup.classes.index(cell)
    if not list(task.encode(screening.usable_rows(sample.items, setup), setup)):
        raise InputError(f"{paths[0]}: no row is left to score on")
    return sample.total


def _lengths(examples: Sequence[Example], tensor: str = "input_ids") -> list[int]:
    """Of a row with several texts, that of its longest."""
    names = [n for n in examples[0].tensors if n.endswith(tensor) and not n.startswith("decoder_")]
    return [max(int(np.size(example.tensors[name])) for name in names) for example in examples]
