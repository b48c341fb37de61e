"""Tasks whose graph computes the loss itself. The same code scores the trained model in PyTorch."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.tasks.task import Scores, Task

if TYPE_CHECKING:
    from nebula.models.pytorch_tracing import Signature

PREDICTIONS = "predictions"

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Marks:
    """How a loss looks beyond its rows; see "Own functions" in docs/reference/onnx.md."""

    whole_batch: Callable[[Any], Any] = lambda rows: rows
    at_start: Callable[[Any], Any] = lambda rows: rows


# Gives each row's `loss`, scores and predictions, from a model and its inputs.
Measure = Callable[[Any, Tensors, Marks], Tensors]
# Calls a function with a PyTorch model.
Runner = Callable[[Callable[[Any], Tensors]], Tensors]


class OwnLoss(Task):
    sees_whole_batch = False
    compares_with_start = False

    @abstractmethod
    def measure(self, job: Job, data: Manifest, folder: Path | None = None) -> Measure:
        """`folder` holds a trained model, which may say more of itself than the job's source."""

    def output_names(self, data: Manifest) -> list[str]:
        return ["loss", *self.declared.scores, *[PREDICTIONS] * self.declared.keeps_logits]

    def signature(self, job: Job, manifest: Manifest) -> "Signature":
        import torch

        from nebula.models import pytorch_marks
        from nebula.models.pytorch_tracing import Signature

        measure, names = self.measure(job, manifest), self.output_names(manifest)

        def compute(model: Any, inputs: Tensors) -> tuple[Any, ...]:
            rows = measure(model, inputs, Marks(pytorch_marks.whole_batch, pytorch_marks.at_start))
            return *(rows[name] for name in names), torch.ones_like(rows["loss"])

        stored = next(iter(manifest.splits.values()))["tensors"]
        real = {name: torch.float32 for name, it in stored.items() if it["dtype"] == "F32"}
        outputs = dict.fromkeys([*names, "targets"])
        return Signature(self.graph_inputs(manifest), compute, outputs, real)

    def scores(
        self, measure: Measure, data: Manifest, groups: Sequence[slice], run: Runner, start: Runner
    ) -> Iterator[tuple[Scores, list[NDArray[Any]]]]:
        """The means and the predictions of the evaluation rows so far, after each group."""
        sums, predictions, count = Counter[str](), [], 0
        for rows in groups:
            outputs = self._measure_rows(measure, self._inputs_of(data, rows), run, start)
            count += len(outputs["loss"])
            for name, values in outputs.items():
                if name == PREDICTIONS:
                    predictions.append(values.numpy())
                else:
                    sums[name] += values.double().sum().item()
            yield {name: total / count for name, total in sums.items()}, predictions

    def _measure_rows(
        self, measure: Measure, inputs: Tensors, run: Runner, start: Runner
    ) -> Tensors:
        noted = []

        def note(rows: Any) -> Any:
            noted.append(rows)
            return rows

        if self.compares_with_start:
            start(lambda model: measure(model, inputs, Marks(at_start=note)))
        return run(lambda model: measure(model, inputs, Marks(at_start=lambda _: noted.pop(0))))

    def _inputs_of(self, data: Manifest, rows: slice) -> Tensors:
        import torch

        inputs = {}
        for name, (_, axis) in self.graph_inputs(data).items():
            values = data.tensor("eval", name, rows)
            if f"lengths.{axis}" in data.tensor_names:
                values = values[:, : data.tensor("eval", f"lengths.{axis}", rows).max()]
            is_real = values.dtype.kind == "f"
            inputs[name] = torch.from_numpy(values.astype(np.float32 if is_real else np.int64))
        return inputs
