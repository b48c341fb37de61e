"""What a task is: a model head, a way from rows to tensors, scores, and a way to predict."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from numpy.typing import NDArray

from nebula.data.classes import Classes
from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell
from nebula.data.tally import Tally
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import IGNORED, TensorLayout, Tensors
from nebula.declarations import Declaration
from nebula.job import Job

if TYPE_CHECKING:
    from nebula.models.pytorch_tracing import Signature

TEXT_COLUMNS = ("text", "sentence", "content", "review", "document", "body", "tweet", "comment")
_BATCH_ROWS = 128

Scores = dict[str, float]
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Setup:
    """All that a task works with besides the rows."""

    job: Job
    tokenizer: Tokenizer
    max_length: int
    classes: Classes = field(default_factory=lambda: Classes([]))
    tally: Tally = field(default_factory=Tally)
    # What a featurizer learns that the trained model needs, as JSON. It joins `preparation`.
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def prefix(self) -> str:
        return self.job.data.prefix or ""


@dataclass(frozen=True)
class Example:
    tensors: Tensors
    reference: Any = None  # what scoring needs beyond the labels, as JSON


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = None
    beams: int | None = None
    rounds: int | None = None  # of mask-predict
    temperature: float = 0.0  # 0 takes the likeliest token


class Model(Protocol):
    """A trained model, run by some library. Rows go in and come out unpadded."""

    def logits(self, rows: Sequence[Inputs]) -> Iterator[NDArray[Any]]:
        """Each row's logits, which may be followed by those of padding."""

    def generate(self, rows: Sequence[Inputs], decoding: Decoding) -> list[list[int]]:
        """Each row's new tokens."""


class Featurizer(ABC):
    """A way from rows to tensors."""

    usual_columns: Sequence[Columns]  # tried in order where the job names none
    options: frozenset[str] = frozenset()  # the compiler's keys of [data] that not all tasks have
    further_columns: Sequence[str] = ()  # the usual names of those that it reads beside these
    default_length = 512
    is_paired = False  # each row belongs to the row of the same number in another data set

    def usual_length(self, job: Job) -> int:
        return self.default_length

    def layouts_for(self, setup: Setup) -> dict[str, TensorLayout]:
        """For a task whose tensors depend on what its rows hold."""
        return self.layouts(setup.tokenizer)

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        padding = {"input_ids": tokenizer.pad_id}
        inputs = {n: TensorLayout("sequence", padding.get(n, 0)) for n in tokenizer.input_names}
        return {**inputs, "labels": TensorLayout("sequence", IGNORED)}

    def class_cells(self, row: Row) -> Sequence[Cell]:
        """The row's class names, for tasks with the option `label_names`."""
        return ()

    def is_empty(self, row: Row) -> bool:
        return all(cell.is_empty() for cell in row.text)

    @abstractmethod
    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]: ...


class Task(Featurizer):
    auto_class: str  # the class in transformers that puts this task's head on a model
    generates = False
    scores_generated_text = False  # it has `generation_scores`
    takes_chat = False  # `nebula predict --chat`

    def __init__(self, declared: Declaration) -> None:
        self.declared = declared

    @property
    def decoding_flags(self) -> frozenset[str]:
        """The fields of `Decoding` that it heeds."""
        return frozenset({"max_new_tokens", "beams", "temperature"} if self.generates else ())

    @property
    def prediction_columns(self) -> Sequence[Columns]:
        return self.usual_columns

    # The model.

    def model_config(self, manifest: Manifest) -> dict[str, Any]:
        """Arguments for `from_pretrained` that fit the head to the data."""
        if "label_names" not in self.options:
            return {}
        if manifest.label_names is None:  # tensor files number their classes
            top = max(
                split["tensors"]["labels"].get("max", 0) for split in manifest.splits.values()
            )
            return {"num_labels": max(2, top + 1)}
        names = manifest.label_names
        return {
            "num_labels": len(names),
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }

    def graph_inputs(self, manifest: Manifest) -> dict[str, tuple[str, str | int]]:
        """The exported graph's inputs, with their axes. All but `labels` are int64."""
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: ("batch", "sequence") for name in names if name in manifest.tensor_names}

    def graph_key(self, job: Job, manifest: Manifest) -> object:
        """All that `signature` depends on, as JSON."""
        return self.graph_inputs(manifest)

    def signature(self, job: Job, manifest: Manifest) -> "Signature":
        from nebula.models.pytorch_tracing import Signature

        return Signature(self.graph_inputs(manifest), self.logits)

    def logits(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        """Runs a PyTorch model, and gives the one tensor that the loss takes: classes last."""
        caching = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        return self._logits(model(**inputs, **caching, return_dict=True), inputs)

    def _logits(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        return outputs.logits

    # The trained model.

    def write_beside(self, job: Job, out: Path) -> None:
        """Adds to an exported folder what other programs need to use it for this task."""

    def loss_scores(self, loss: float) -> Scores:
        """Scores that follow from the mean loss."""
        return {}

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        """Scores that compare the predictions for the evaluation rows with their labels."""
        return {}

    def generation_scores(self, data: Manifest, model: Model, setup: Setup) -> Scores:
        """Scores that need generated text, and so the exported model."""
        return {}

    @abstractmethod
    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        """One result for each row, as JSON."""


def batches(items: Iterable[_Item], size: int = _BATCH_ROWS) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def perplexity(loss: float) -> Scores:
    # JSON has no infinity, and a model this bad needs no exact figure.
    return {"perplexity": math.exp(min(loss, 700.0))}
