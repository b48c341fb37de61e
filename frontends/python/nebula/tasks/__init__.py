"""The tasks that a job can name. Each is a subclass of `Task` or `Part` and its declaration."""

from importlib import import_module

from nebula.declarations import DECLARATIONS
from nebula.errors import InputError
from nebula.job import Job
from nebula.models import hub
from nebula.tasks.part import LastPart, Part
from nebula.tasks.task import Featurizer, Task

_ALL = {
    name: getattr(import_module(declared.module), declared.class_name)(declared)
    for name, declared in DECLARATIONS.items()
}
TASKS: dict[str, Task] = {name: task for name, task in _ALL.items() if isinstance(task, Task)}
PARTS: dict[str, Part] = {name: part for name, part in _ALL.items() if isinstance(part, Part)}
FEATURIZERS: dict[str, Featurizer] = {
    **TASKS,
    **{name: part.featurizer for name, part in PARTS.items() if part.featurizer},
}
# How text is prepared for an ONNX file whose job gives a loss in place of a task.
_TASK_OF_LOSS = {"cross_entropy": "classification", "mse": "regression"}


def task_of(job: Job) -> Task:
    name = job.model.task or _TASK_OF_LOSS.get(job.model.loss or "")
    if name is None:
        raise job.error(
            "model.loss",
            "a graph that computes its own loss takes .safetensors data; "
            "to train on text, give a task in place of loss",
        )
    if name in PARTS:
        raise _alone(job)
    return TASKS[name]


def featurizer_of(job: Job) -> Featurizer:
    """How the job's data becomes tensors. A model without data takes its first producer's way."""
    if job.producers and not job.model.data:
        return featurizer_of(job.producers[0])
    return FEATURIZERS.get(job.model.task or "") or task_of(job)


def check_parts(job: Job) -> None:
    """Refuses a `Part` where its graph could not be built. The compiler checks the joins."""
    for own in job.by_model():
        part = PARTS.get(own.model.task or "")
        if part and not job.models:
            raise _alone(job)
        if part and not hub.is_huggingface(own):
            continue
        if part and part.featurizer and not own.model.data:
            raise own.error(
                "model.task", f'{own.model.task} needs text of its own, as data = "NAME"'
            )
        if part and not part.featurizer and own.model.data:
            raise own.error("model.data", f"{own.model.task} takes no data of its own")
        if part:
            part.check(own)


def _alone(job: Job) -> InputError:
    return job.error("model.task", f"{job.model.task} is for one of several [[model]] tables")


def last_part_of(job: Job) -> LastPart:
    """The task that scores and uses a job of several models, if their tasks make a recipe."""
    *producers, last = job.models
    part = PARTS.get(last.task or "")
    if not isinstance(part, LastPart) or any(model.task != part.takes_from for model in producers):
        recipes = " or ".join(
            f"{other.takes_from} with {name}"
            for name, other in PARTS.items()
            if isinstance(other, LastPart)
        )
        raise job.error(
            "model",
            f"of the jobs with several models, only {recipes} can be run here; "
            "summary.json has the loss of any",
        )
    return part
