"""What a run's results come to: the task's scores, the model, and summary.json."""

import json
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nebula import console, processes
from nebula.console import format_bytes, format_duration
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.tasks import PARTS, TASKS, scores
from nebula.training import disk, saved
from nebula.training.display import format_scores
from nebula.training.folder import TrainingFolder, write_json
from nebula.training.history import History
from nebula.training.records import Record


def open_history(
    inputs: Inputs, folder: TrainingFolder, saved_step: int, clouds: Sequence[str] = ()
) -> History:
    """The `clouds` whose folders it reads are the job's, unless they are named."""
    job = inputs.job
    # Several models have one evaluation between them, which is the last one's loss.
    data_of = {} if job.models else {data.cloud or "": data.name for data in job.data_sets}

    def score(evaluation: Record, cloud: str) -> Record:
        if job.models:
            return evaluation
        index = list(data_of).index(cloud) if data_of else 0
        owner, data = job.by_data_set()[index], inputs.data_sets[index]
        predictions = folder.run(cloud) / "predictions" / f"step-{evaluation['step']}.safetensors"
        try:
            return scores.score(owner, data, evaluation, predictions)
        except FileNotFoundError as failure:
            _warn_of_missing_scores(failure)
            return scores.score(owner, data, evaluation, None)

    clouds = clouds or [cloud.name for cloud in job.clouds]
    return History(folder, clouds, score, data_of, saved_step)


def conclude(
    inputs: Inputs, folder: TrainingFolder, plan: Mapping[str, Any], history: History
) -> Record:
    """Writes the model of a run that has taken all its steps, and then the summary."""
    # Imported earlier, its libraries would hold their memory for as long as training lasts.
    from nebula import export

    job, patience = inputs.job, inputs.job.patience_seconds
    disk.when_there_is_room(history.save, patience)
    runs = folder.runs()
    last = saved.find(job, runs) if job.train.keep_best else saved.Saved(plan["steps"])
    write = partial(
        export.write, job, runs, folder.path, step=last.step, best=True, owns_folder=True
    )
    exported = disk.when_there_is_room(write, patience)
    summary = {"steps": last.step, **_summarize(inputs, folder, plan, history, exported)}
    if last.best_step:
        summary["best"] = {"step": exported, "score": job.train.keep_best, "misses": last.misses}
    disk.when_there_is_room(partial(write_json, folder.summary, summary), patience)
    return summary


def finished_summary(
    job: Job, folder: TrainingFolder, plan: Mapping[str, Any], done: int
) -> Record | None:
    """The summary is written last, and removed when training goes on."""
    try:
        summary = json.loads(folder.summary.read_bytes())
        best = summary.get("best", {"step": summary["steps"], "score": "", "misses": 0})
        last = saved.Saved(summary["steps"], misses=best["misses"])
    except (OSError, ValueError, KeyError, AttributeError):
        return None
    # The clouds' folders may have been deleted since, to free the disk.
    if not last.is_last(plan["steps"], job.train.patience) or (done != last.step and folder.runs()):
        return None
    from nebula import export

    is_written = export.is_written(folder.path, plan["plan_hash"], best["step"])
    return summary if is_written and best["score"] in ("", job.train.keep_best) else None


def _summarize(
    inputs: Inputs, folder: TrainingFolder, plan: Mapping[str, Any], history: History, step: int
) -> Record:
    """`step` is that of the exported model."""
    evaluation = next((line for line in history.evaluations if line["step"] == step), None)
    peaks: dict[str, int] = {}
    tensor_peaks: dict[str, int] = {}
    ranks: dict[str, list[Record]] = {}
    for cloud in inputs.job.clouds:
        file = folder.run(cloud.name) / "summary.json"
        if not file.exists():  # The cloud was away at the end.
            continue
        summary = json.loads(file.read_bytes())
        peaks |= summary["peak_memory_bytes"]
        tensor_peaks |= summary.get("peak_tensor_bytes", {})  # Release 0.1.0 wrote none.
        ranks |= summary["ranks"]
    # A run that was carried on from its last step has taken none.
    seconds = [step["seconds"] for step in history.steps] or [0]
    traffic = [step["wire_bytes"] for step in history.steps] or [0]
    return {
        "seconds_per_step": statistics.median(seconds),
        "predicted_seconds_per_step": plan["predicted_seconds_per_step"],
        "wire_bytes_per_step": statistics.fmean(traffic),
        "peak_memory_bytes": peaks,
        "peak_tensor_bytes": tensor_peaks,
        "ranks": ranks,
        "eval": evaluation and evaluation | _generation_scores(inputs, folder.model),
    }


def report(folder: TrainingFolder, summary: Record) -> None:
    cost = format_duration(summary["seconds_per_step"])
    if traffic := summary["wire_bytes_per_step"]:
        cost += f" and sent {format_bytes(traffic)}"
    console.say(f"Finished step {summary['steps']}. A step took {cost}.")
    if best := summary.get("best"):
        since = (
            f", and the {best['misses']} evaluations since were no better" if best["misses"] else ""
        )
        console.say(
            f"The model is that of step {best['step']}, which has the best {best['score']}{since}."
        )
    if summary["eval"]:
        console.say(f"Evaluation: {format_scores(summary['eval'])}")
    console.say(f"The trained model is in {folder.model}")


def _generation_scores(inputs: Inputs, model: Path) -> Record:
    name = inputs.job.model.task or ""
    task = PARTS.get(name) if inputs.job.models else TASKS.get(name)
    if not (task and task.generates):
        return {}
    try:
        return processes.call_isolated(
            scores.generation_scores, inputs.job, inputs.data_sets, model
        )
    except FileNotFoundError as failure:
        _warn_of_missing_scores(failure)
        return {}


def _warn_of_missing_scores(failure: FileNotFoundError) -> None:
    console.warn(
        f"some scores are left out, as there is no {failure.filename}; `nebula eval` gives them"
    )
