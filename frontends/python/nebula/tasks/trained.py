"""Uses a trained model: scores it on a job's evaluation data, or predicts for new rows."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula import console
from nebula.data.classes import Classes
from nebula.data.columns import Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell, Place
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.errors import InputError
from nebula.export.record import Record
from nebula.job import Job
from nebula.models import hub, peft_loading, pooling, source_head
from nebula.tasks import TASKS, preparation, scores, screening, task_of
from nebula.tasks.engines import OnnxEngine, TransformersEngine
from nebula.tasks.own_loss import OwnLoss
from nebula.tasks.task import Decoding, Model, Setup, batches
from nebula.tasks.totals import Totals

_CHUNK_ROWS = 256
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.onnx)", re.ASCII)


def load_trained(job: Job, path: Path) -> tuple[Model, Setup]:
    """`path` is a folder that `nebula train` wrote, its model/, an .onnx file or a hub name."""
    task, path = task_of(job), _find_model(job, path)
    record = _record(path)
    if record:
        hub.pin(record.commits)
    whole = (path / "config.json").is_file()
    tokenizer = Tokenizer(job, path if whole else tokenizer_folder(job))
    setup = preparation.make_setup(job, tokenizer)
    setup.facts.update(record.facts if record else {})
    if "label_names" in task.options:
        setup = replace(setup, classes=Classes(_class_names(job, path, record)))
    with console.working(f"Loading {path}"):
        if path.is_file():
            return OnnxEngine(path, tokenizer), setup
        return TransformersEngine(path, task, tokenizer.pad_id, _head(job, path)), setup


def evaluate(job: Job, path: Path) -> dict[str, Any]:
    """The scores that training reports, worked out again without Nebula's runtime."""
    if not (job.data.eval or job.data.eval_fraction):
        raise job.error("data.eval", "the job has no evaluation data; add --set data.eval=FILE")
    if not preparation.is_text(job):
        return _evaluate_tensors(job, _find_model(job, path))
    task = task_of(job)
    model, setup = load_trained(job, path)
    with tempfile.TemporaryDirectory() as scratch:
        data = preparation.prepare_evaluation(job, setup, Path(scratch))
        if isinstance(task, OwnLoss):
            return _evaluate_own_loss(task, model, setup, data)
        totals = Totals.of(job)
        for inputs, labels in _chunks(data):
            for logits, row_labels in zip(model.logits(inputs), labels, strict=True):
                totals.add(logits, row_labels)
        result = scores.complete(job, data, totals.means(), totals.predictions())
        return result | task.generation_scores(data, model, setup)


def predict(job: Job, path: Path, rows: Iterable[Row], decoding: Decoding) -> Iterator[Any]:
    task = task_of(job)
    model, setup = load_trained(job, path)
    for batch in batches(screening.counting_unknown_tokens(rows, setup)):
        yield from task.predict(batch, model, setup, decoding)
    for note in setup.tally.notes():
        console.warn(note)


def converse(
    job: Job, path: Path, messages: Iterable[str], system: str | None, decoding: Decoding
) -> Iterator[Any]:
    """Answers each message, with all that went before it."""
    task, (model, setup) = task_of(job), load_trained(job, path)
    history = [{"role": "system", "content": system}] if system else []
    for number, message in enumerate(messages, 1):
        history.append({"role": "user", "content": message})
        place = Place(Path("--chat"), number)
        row = Row(place, (Cell(place, "text", list(history)),), Cell(place, "", None))
        (reply,) = task.predict(
            list(screening.counting_unknown_tokens([row], setup)), model, setup, decoding
        )
        history.append({"role": "assistant", "content": reply["text"]})
        yield reply
    for note in setup.tally.notes():
        console.warn(note)


def _evaluate_own_loss(task: OwnLoss, model: Model, setup: Setup, data: Manifest) -> dict[str, Any]:
    from nebula.export import lazy_network, scoring
    from nebula.export.trained_weights import TrainedWeights
    from nebula.export.verification import TrainedModel
    from nebula.models.starting_model import StartingModel

    job = setup.job
    if not isinstance(model, TransformersEngine):
        raise job.error(
            "model.task", f"for {job.model.task}, `nebula eval` needs a Hugging Face folder"
        )
    start: lazy_network.Runner = model.call
    if task.compares_with_start:
        source = StartingModel(job, data)
        unchanged = TrainedWeights(replace(job, settings={}), {}, [])
        start = lazy_network.runner(
            lazy_network.untrained(
                TrainedModel(job, source.graph, unchanged, None, shards=source.shards)
            )
        )
    measure, groups = task.measure(job, data, setup.tokenizer.folder), scoring.groups_of(job, data)
    with console.progress("Evaluating", len(groups)) as advance:
        for means, predictions in task.scores(measure, data, groups, model.call, start):  # noqa: B007
            advance(1)
    return scores.complete(job, data, means, np.concatenate(predictions) if predictions else None)


def _download(job: Job, name: str) -> Path:
    model = replace(job.model, source=name, revision=None)
    other = replace(job, model=model, locations={"model.source": f"{name} is no folder here"})
    folder = hub.description_folder(other)
    hub.fetch_weights(other)
    if pooling.is_described(folder):
        hub.fetch_modules(other)
    return folder


def _find_model(job: Job, path: Path) -> Path:
    if _HUB_NAME.fullmatch(str(path)) and not Path(path.parts[0]).exists():
        return _download(job, str(path))
    if path.is_file() and path.suffix.lower() == ".onnx":
        return path
    for folder in (path, path / "model"):
        if (record := Record.load(folder)) and not record.is_whole:
            raise InputError(
                f"{folder}: was only partly written; run `nebula train` or `nebula export` again"
            )
        if (folder / "model.onnx").is_file():
            return folder / "model.onnx"
        if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
            return folder
    raise InputError(
        f"{path}: there is no model here; give the --out folder of `nebula train` or "
        "`nebula export`, a Hugging Face folder or an .onnx file"
    )


def _record(path: Path) -> Record | None:
    return Record.load(path.parent if path.is_file() else path)


def _class_names(job: Job, path: Path, record: Record | None) -> Sequence[str]:
    """The model's own. The data names them only for a model that does not."""
    if path.is_dir() and (config := _merged_config(path, record)):
        return source_head.class_names(config)
    if record and record.label_names:
        return record.label_names
    return preparation.prepare_cached(job).label_names or ()


def _head(job: Job, folder: Path) -> Mapping[str, Any]:
    """What an adapter's base model must be loaded with."""
    record = _record(folder)
    if not peft_loading.is_adapter(folder):
        return {}
    if record and record.head is not None:
        return record.head
    if task_of(job).generates:
        return {}
    if config := _merged_config(folder, record):
        return {key: config[key] for key in ("id2label", "pad_token_id") if key in config}
    return task_of(job).model_config(preparation.prepare_cached(job))


def _merged_config(folder: Path, record: Record | None) -> dict[str, Any]:
    """An adapter of release 0.1 says nothing of its head, but the model beside it does."""
    if record and record.files is None and Record.load(folder.parent / "model") == record:
        folder = folder.parent / "model"
    file = folder / "config.json"
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _chunks(data: Manifest) -> Iterator[tuple[list[dict[str, list[int]]], NDArray[Any]]]:
    """The evaluation rows' inputs without their padding, and their labels with it."""
    rows = data.splits["eval"]["rows"]
    names = [n for n in data.tensor_names if n != "labels" and not n.startswith("lengths.")]
    with console.progress("Evaluating", rows) as advance:
        for start in range(0, rows, _CHUNK_ROWS):
            chosen = slice(start, start + _CHUNK_ROWS)
            labels = data.tensor("eval", "labels", chosen)
            inputs: list[dict[str, list[int]]] = [{} for _ in labels]
            for name in names:
                axis = "target_sequence" if name.startswith("decoder_") else "sequence"
                values, lengths = (
                    data.tensor("eval", n, chosen) for n in (name, f"lengths.{axis}")
                )
                for row, padded, length in zip(inputs, values, lengths, strict=True):
                    row[name] = padded[:length].tolist()
            yield inputs, labels
            advance(len(labels))


def _evaluate_tensors(job: Job, path: Path) -> dict[str, Any]:
    if (job.model.loss or "").startswith("output:"):
        raise job.error(
            "model.loss", "`nebula eval` needs a task, cross_entropy or mse; see summary.json"
        )
    if isinstance(TASKS.get(job.model.task or ""), OwnLoss):
        raise job.error("model.task", "for this task `nebula eval` needs text; see summary.json")
    data, totals = preparation.prepare_cached(job), Totals.of(job)
    model: OnnxEngine | TransformersEngine
    if path.is_file():
        model = OnnxEngine(path, None)
        names = [name for name in model.input_names if name in data.tensor_names]
    else:
        task = task_of(job)
        head = _head(job, path)
        model, names = TransformersEngine(path, task, 0, head), list(task.graph_inputs(data))
    rows, size = data.splits["eval"]["rows"], job.train.batch_size
    with console.progress("Evaluating", rows) as advance:
        for start in range(0, rows, size):
            chosen = slice(start, start + size)
            outputs = model.run({name: data.tensor("eval", name, chosen) for name in names})
            for logits, labels in zip(outputs, data.tensor("eval", "labels", chosen), strict=True):
                totals.add(logits, labels)
            advance(len(outputs))
    return scores.complete(job, data, totals.means(), None)
