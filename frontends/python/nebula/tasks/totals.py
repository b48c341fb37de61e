"""Sums a loss row by row, and keeps predictions as the runtime does."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula.data.writer import IGNORED
from nebula.job import Job
from nebula.tasks import TASKS


@dataclass
class Totals:
    squared_error: bool
    shifts_labels: bool
    keeps_logits: bool
    outputs: list[NDArray[Any]]
    loss: float = 0.0
    targets: int = 0
    correct: int = 0

    @classmethod
    def of(cls, job: Job) -> "Totals":
        if not (task := TASKS.get(job.model.task or "")):
            return cls(job.model.loss == "mse", False, False, [])
        declared = task.declared
        return cls(declared.loss == "mse", declared.shifts_labels, declared.keeps_logits, [])

    def add(self, logits: NDArray[Any], labels: NDArray[Any]) -> None:
        is_kept = self.keeps_logits or self.squared_error
        self.outputs.append(logits if is_kept else np.asarray(logits.argmax(-1)))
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
