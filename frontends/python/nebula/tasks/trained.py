"""Uses a trained model: scores it on a job's evaluation data, or predicts for new rows."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula import console
from nebula.data.classes import Classes
from nebula.data.columns import Row
from nebula.data.manifest import Manifest
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.data.writer import IGNORED
from nebula.errors import InputError
from nebula.job import Job
from nebula.tasks import TASKS, preparation, scores, task_of
from nebula.tasks.engines import OnnxEngine, TransformersEngine
from nebula.tasks.task import Decoding, Model, Setup, batches

_CHUNK_ROWS = 256


def load_trained(job: Job, path: Path) -> tuple[Model, Setup]:
    """`path` is a folder that `nebula train` wrote, its model/ folder, or an .onnx file."""
    task, path = task_of(job), _find_model(path)
    whole = (path / "config.json").is_file()
    tokenizer = Tokenizer(job, path if whole else tokenizer_folder(job))
    setup = preparation.make_setup(job, tokenizer)
    head: dict[str, Any] = {}
    names = tokenizer.class_names
    if path.is_file() and (exported := _exported_names(path)):
        names = exported
    elif not whole and ("label_names" in task.options or (path.is_dir() and not task.generates)):
        # An ONNX file does not name its classes, nor does an adapter describe its head.
        data = preparation.prepare_cached(job)
        names, head = list(data.label_names or ()), task.model_config(data)
    if "label_names" in task.options:
        setup = replace(setup, classes=Classes(names))
    with console.working(f"Loading {path}"):
        if path.is_file():
            return OnnxEngine(path, tokenizer), setup
        return TransformersEngine(path, task, tokenizer.pad_id, head), setup


def evaluate(job: Job, path: Path) -> dict[str, Any]:
    """The scores that training reports, worked out again without Nebula's runtime."""
    if not (job.data.eval or job.data.eval_fraction):
        raise job.error("data.eval", "the job has no evaluation data; add --set data.eval=FILE")
    if not preparation.is_text(job):
        return _evaluate_tensors(job, _find_model(path))
    task = task_of(job)
    model, setup = load_trained(job, path)
    with tempfile.TemporaryDirectory() as scratch:
        data = preparation.prepare_evaluation(job, setup, Path(scratch))
        totals = _Totals.of(job)
        for inputs, labels in _chunks(data):
            for logits, row_labels in zip(model.logits(inputs), labels, strict=True):
                totals.add(logits, row_labels)
        result = scores.complete(job, data, totals.means(), totals.predictions())
        return result | task.generation_scores(data, model, setup)


def predict(job: Job, path: Path, rows: Iterable[Row], decoding: Decoding) -> Iterator[Any]:
    task = task_of(job)
    model, setup = load_trained(job, path)
    for batch in batches(rows):
        yield from task.predict(batch, model, setup, decoding)
    for note in setup.tally.notes():
        console.warn(note)


def _find_model(path: Path) -> Path:
    if path.is_file() and path.suffix.lower() == ".onnx":
        return path
    for folder in (path, path / "model"):
        if (folder / "model.onnx").is_file():
            return folder / "model.onnx"
        if (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file():
            return folder
    raise InputError(
        f"{path}: there is no model here; give the --out folder of `nebula train` or "
        "`nebula export`, a Hugging Face folder or an .onnx file"
    )


def _exported_names(graph: Path) -> list[str]:
    """The classes that `nebula export` noted beside an ONNX file; they spare reading the data."""
    try:
        return list(json.loads(graph.with_name("nebula.json").read_bytes())["label_names"])
    except (OSError, ValueError, KeyError, TypeError):
        return []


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
    data, totals = preparation.prepare_cached(job), _Totals.of(job)
    model: OnnxEngine | TransformersEngine
    if path.is_file():
        model = OnnxEngine(path, None)
        names = [name for name in model.input_names if name in data.tensor_names]
    else:
        task = task_of(job)
        head = {} if (path / "config.json").is_file() else task.model_config(data)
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


@dataclass
class _Totals:
    """Sums the loss row by row, and keeps predictions as the runtime does."""

    squared_error: bool
    shifts_labels: bool
    keeps_logits: bool
    outputs: list[NDArray[Any]]
    loss: float = 0.0
    targets: int = 0
    correct: int = 0

    @classmethod
    def of(cls, job: Job) -> "_Totals":
        squared_error = job.model.task == "regression" or job.model.loss == "mse"
        task = TASKS.get(job.model.task or "")
        keeps_logits = squared_error or bool(task and task.keeps_logits)
        return cls(squared_error, bool(task and task.shifts_labels), keeps_logits, [])

    def add(self, logits: NDArray[Any], labels: NDArray[Any]) -> None:
        self.outputs.append(logits if self.keeps_logits else np.asarray(logits.argmax(-1)))
        if self.squared_error:
            self.loss += float(np.sum((logits.ravel().astype(float) - labels.ravel()) ** 2))
            self.targets += labels.size
            return
        logits = logits.reshape(-1, logits.shape[-1])
        labels = labels.astype(np.int64).ravel()[int(self.shifts_labels) :]
        (positions,) = (labels != IGNORED).nonzero()
        logits, labels = logits[positions], labels[positions]
        logits -= logits.max(-1, keepdims=True)
        losses = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(labels)), labels]
        self.loss += float(losses.sum(dtype=float))
        self.targets += len(labels)
        self.correct += int((logits.argmax(-1) == labels).sum())

    def means(self) -> dict[str, float]:
        targets = max(self.targets, 1)
        accuracy = {} if self.squared_error else {"accuracy": self.correct / targets}
        return {"loss": self.loss / targets, **accuracy}

    def predictions(self) -> NDArray[Any]:
        shape = np.max([output.shape for output in self.outputs], axis=0)
        joined = np.zeros((len(self.outputs), *shape), self.outputs[0].dtype)
        for row, output in enumerate(self.outputs):
            corner: tuple[Any, ...] = (row, *map(slice, output.shape))
            joined[corner] = output
        return joined
