"""One invocation of `nebula train`, from a compiled job to its summary."""

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nebula import console, processes
from nebula.console import format_bytes, format_duration
from nebula.errors import Stopped
from nebula.inputs import Inputs
from nebula.job import Job, Link
from nebula.tasks import PARTS, TASKS, scores
from nebula.training import checkpoints, clouds, records, trained_model
from nebula.training.display import Display, format_scores
from nebula.training.folder import TrainingFolder, write_json
from nebula.training.records import Record


def train(inputs: Inputs, folder: TrainingFolder) -> None:
    with folder.locked():
        plan = folder.compile(inputs)
        runs = [folder.run(cloud.name) for cloud in inputs.job.clouds]
        done = _saved_step(inputs.job, folder)
        if _is_finished(folder, plan["steps"], done):
            console.say(f"{folder.path} already holds all {done} steps of this job.")
            summary = json.loads(folder.summary.read_text())
        else:
            _announce(inputs, plan, done)
            evaluation = _run_clouds(inputs, folder, runs, plan["steps"], done)
            job = inputs.job
            checkpoint = checkpoints.join(runs, None, job.is_data_parallel, job.may_be_away)
            trained_model.write(inputs, checkpoint, folder.path)
            if evaluation:
                evaluation |= _generation_scores(inputs, folder.model)
            summary = _summarize(folder, runs, plan, evaluation)
            write_json(folder.summary, summary)
        _report(folder, summary)


def _saved_step(job: Job, folder: TrainingFolder) -> int:
    steady = (cloud.name for cloud in job.clouds if cloud.name not in job.may_be_away)
    return checkpoints.newest_step([folder.run(cloud) for cloud in steady])


def _is_finished(folder: TrainingFolder, steps: int, done: int) -> bool:
    """The summary is written last, and removed when training goes on."""
    return done == steps and folder.summary.exists() and folder.model.exists()


def _announce(inputs: Inputs, plan: Mapping[str, Any], done: int) -> None:
    console.say(plan["summary"].rstrip())
    if inputs.job.links:
        console.say(f"All {len(inputs.job.clouds)} clouds run on this machine, over loopback.")
    for link in inputs.job.links:
        console.say(f"The link between {' and '.join(link.between)} is {_slowing(link)}.")
    if done:
        console.say(f"Resuming after step {done}.")


def _slowing(link: Link) -> str:
    limits = []
    if link.bandwidth:
        limits.append(f"{console.format_bandwidth(link.bandwidth)} each way")
    if link.rtt:
        limits.append(f"a round trip of {format_duration(link.rtt)}")
    return f"slowed to {' and '.join(limits)}" if limits else "not slowed"


def _run_clouds(
    inputs: Inputs, folder: TrainingFolder, runs: Sequence[Path], steps: int, done: int
) -> Record | None:
    """Returns the last step's evaluation, if the job has one."""
    # Several models have one evaluation between them, which is the last one's loss.
    names = {} if inputs.job.models else {data.cloud: data.name for data in inputs.job.data_sets}

    def score(evaluation: Record, run: Path) -> Record:
        if inputs.job.models:
            return evaluation
        predictions = run / "predictions" / f"step-{evaluation['step']}.safetensors"
        index = list(names).index(run.name) if names else 0
        job, data = inputs.job.by_data_set()[index], inputs.data_sets[index]
        return scores.score(job, data, evaluation, predictions)

    folder.summary.unlink(missing_ok=True)
    metrics = records.StepMerger([run / "metrics.jsonl" for run in runs], folder.metrics, done)
    evaluations = records.EvaluationMerger(
        [run / "eval.jsonl" for run in runs], folder.evaluations, done, score, names
    )
    with Display(steps, metrics.poll()) as display:

        def poll() -> None:
            display.show_steps(metrics.poll())
            display.show_evaluations(evaluations.poll())

        finished = clouds.run(inputs.job, folder, poll)
    if not finished:
        saved = _saved_step(inputs.job, folder)
        state = f"with step {saved} of {steps} saved" if saved else "before any step was saved"
        raise Stopped(f"Stopped {state}. The same command resumes.")
    return evaluations.at(steps)


def _generation_scores(inputs: Inputs, model: Path) -> Record:
    name = inputs.job.model.task or ""
    task = PARTS.get(name) if inputs.job.models else TASKS.get(name)
    if not (task and task.generates):
        return {}
    return processes.call_isolated(scores.generation_scores, inputs.job, inputs.data_sets, model)


def _summarize(
    folder: TrainingFolder, runs: Sequence[Path], plan: Mapping[str, Any], evaluation: Record | None
) -> Record:
    steps = records.read(folder.metrics)
    peaks: dict[str, int] = {}
    ranks: dict[str, list[Record]] = {}
    for run in runs:
        summary = json.loads((run / "summary.json").read_text())
        peaks |= summary["peak_memory_bytes"]
        ranks |= summary["ranks"]
    return {
        "steps": plan["steps"],
        "seconds_per_step": statistics.median(step["seconds"] for step in steps),
        "predicted_seconds_per_step": plan["predicted_seconds_per_step"],
        "wire_bytes_per_step": statistics.fmean(step["wire_bytes"] for step in steps),
        "peak_memory_bytes": peaks,
        "ranks": ranks,
        "eval": evaluation,
    }


def _report(folder: TrainingFolder, summary: Record) -> None:
    cost = format_duration(summary["seconds_per_step"])
    if traffic := summary["wire_bytes_per_step"]:
        cost += f" and sent {format_bytes(traffic)}"
    console.say(f"Finished step {summary['steps']}. A step took {cost}.")
    if summary["eval"]:
        console.say(f"Evaluation: {format_scores(summary['eval'])}")
    console.say(f"The trained model is in {folder.model}")
