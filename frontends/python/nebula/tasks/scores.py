"""Adds a task's usual scores to what the runtime measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file

from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.tasks import TASKS, task_of
from nebula.tasks.task import Scores, Task


def score(
    job: Job, data: Manifest, evaluation: Mapping[str, Any], predictions: Path | None
) -> dict[str, Any]:
    """Completes one evaluation. Scores whose files are in another cloud are left out."""
    tensor = load_file(predictions)["predictions"] if predictions and predictions.exists() else None
    return complete(job, data, evaluation, tensor)


def complete(
    job: Job, data: Manifest, evaluation: Mapping[str, Any], predictions: NDArray[Any] | None
) -> dict[str, Any]:
    scores = dict(evaluation)
    task = _scoring_task(job, data)
    if task and scores.get("loss") is not None:
        scores |= task.loss_scores(scores["loss"])
    if task and predictions is not None and _is_tokenized(data) and data.has_tensors("eval"):
        scores |= task.prediction_scores(data, predictions)
    return scores


def generation_scores(job: Job, data_sets: Sequence[Manifest], model_folder: Path) -> Scores:
    """Scores of text that the exported model generates; most tasks have none."""
    scored = data_sets if job.models else data_sets[:1]
    if not all(_is_tokenized(data) and data.has_tensors("eval") for data in scored):
        return {}
    if job.models:
        from nebula.tasks import trained_parts

        return trained_parts.generation_scores(job, data_sets, model_folder)
    task = TASKS.get(job.model.task or "")
    if not (task and task.scores_generated_text):
        return {}
    from nebula.tasks.trained import load_trained

    return task.generation_scores(data_sets[0], *load_trained(job, model_folder))


def _is_tokenized(data: Manifest) -> bool:
    """Of tensors that the user made, nothing is known beyond their shapes."""
    return "max_length" in data.preparation


def _scoring_task(job: Job, data: Manifest) -> Task | None:
    return task_of(job) if _is_tokenized(data) else TASKS.get(job.model.task or "")
