"""Uses the trained models of a job that has several, through PyTorch."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nebula import console
from nebula.data.columns import Row
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.networks import loading
from nebula.tasks import PARTS, last_part_of, preparation
from nebula.tasks.part import TrainedPart
from nebula.tasks.task import Decoding, Scores, batches

_BATCH_TOKENS = 1024


def evaluate(job: Job, path: Path) -> Scores:
    """The loss has masks and samples of its own, so it is only near the one of training."""
    task = last_part_of(job)
    evaluated = [
        part for part in job.by_model() if not part.model.data or _has_evaluation_rows(part)
    ]
    if not any(part.model.data for part in evaluated):
        raise job.error(
            "data.eval", "the job has no evaluation data; add --set data.NAME.eval=FILE"
        )
    with tempfile.TemporaryDirectory() as scratch:
        parts = []
        for index, part in enumerate(_load(job, evaluated, path)):
            (folder := Path(scratch, str(index))).mkdir()
            own = part.setup.job
            data = own.model.data and preparation.prepare_evaluation(own, part.setup, folder)
            parts.append(replace(part, data=data or None))
        _check_paired(job, parts)
        return {"loss": _mean_loss(parts), **task.generation_scores(parts)}


def generation_scores(job: Job, data_sets: Sequence[Manifest], path: Path) -> Scores:
    """Each model has a data set."""
    loaded = _load(job, job.by_model(), path)
    parts = [replace(part, data=data) for part, data in zip(loaded, data_sets, strict=True)]
    return last_part_of(job).generation_scores(parts)


def predict(job: Job, path: Path, rows: Iterable[Row], decoding: Decoding) -> Iterator[Any]:
    task = last_part_of(job)
    parts = _load(job, job.by_model()[-1:] if task.predicts_alone else job.by_model(), path)
    for batch in batches(rows):
        yield from task.predict(batch, parts, decoding)
    for note in parts[0].setup.tally.notes():
        console.warn(note)


def _has_evaluation_rows(job: Job) -> bool:
    return bool(job.data.eval or job.data.eval_fraction)


def _load(job: Job, wanted: Sequence[Job], path: Path) -> list[TrainedPart]:
    root = (
        path / "model"
        if (path / "model").is_dir() and not (path / "config.json").exists()
        else path
    )
    parts = []
    for part in wanted:
        folder = root / job.folder_of(part.model)
        with console.working(f"Loading {folder}"):
            network = loading.load_trained(PARTS[part.model.task or ""].network(), part, folder)
        parts.append(TrainedPart(network, preparation.make_setup(part, network.tokenizer)))
    return parts


def _check_paired(job: Job, parts: Sequence[TrainedPart]) -> None:
    if not job.model.data:
        return
    counts = [part.data.splits["eval"]["rows"] for part in parts if part.data]
    if len(counts) < len(job.models) or len(set(counts)) > 1:
        found = " and ".join(map(str, counts))
        raise job.error(
            "data.eval", f"each side needs as many evaluation rows, but there are only {found}"
        )


def _mean_loss(parts: Sequence[TrainedPart]) -> float:
    """The last model's, over the rows of every model that feeds it."""
    *producers, last = parts
    loss = targets = 0.0
    torch.manual_seed(0)
    for producer in producers:
        assert producer.data
        split = producer.data.splits["eval"]
        size = max(1, _BATCH_TOKENS // split["tensors"]["input_ids"]["shape"][1])
        with console.progress("Evaluating", split["rows"]) as advance:
            for start in range(0, split["rows"], size):
                rows = slice(start, start + size)
                given = producer.network.run(_tensors(producer.data, rows))
                totals = last.network.run(given | (_tensors(last.data, rows) if last.data else {}))
                loss += float(totals["loss"].sum())
                targets += float(totals["targets"].sum())
                advance(len(totals["loss"]))
    return loss / max(targets, 1)


def _tensors(data: Manifest, rows: slice) -> dict[str, Any]:
    """Some evaluation rows, padded to the longest of them."""
    tensors = {name: torch.tensor(data.tensor("eval", name, rows)) for name in data.tensor_names}
    (lengths,) = (tensors.pop(name) for name in data.tensor_names if name.startswith("lengths."))
    return {name: tensor[:, : int(lengths.max())].long() for name, tensor in tensors.items()}
