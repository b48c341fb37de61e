"""The tasks that a job can name. Each is one subclass of `Task` and one entry here."""

from nebula.job import Job
from nebula.tasks.causal_lm import CausalLm
from nebula.tasks.masked_lm import MaskedLm
from nebula.tasks.question_answering import QuestionAnswering
from nebula.tasks.sentences import Classification, Regression
from nebula.tasks.seq2seq import Seq2Seq
from nebula.tasks.task import Task
from nebula.tasks.token_classification import TokenClassification

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "regression": Regression(),
    "token-classification": TokenClassification(),
    "question-answering": QuestionAnswering(),
    "masked-lm": MaskedLm(),
    "causal-lm": CausalLm(),
    "seq2seq": Seq2Seq(),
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
    return TASKS[name]
