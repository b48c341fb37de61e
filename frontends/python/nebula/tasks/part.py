"""A task whose model is one of several in a job. Its graph masks, samples and scores by itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nebula.data.columns import Row
from nebula.data.manifest import Manifest
from nebula.declarations import Declaration
from nebula.job import Job
from nebula.tasks.task import Decoding, Featurizer, Scores, Setup

if TYPE_CHECKING:
    from nebula.networks.network import Network


class Part(ABC):
    featurizer: Featurizer | None = None  # None if the model has no data of its own
    generates = False
    decoding_flags: frozenset[str] = frozenset()  # the fields of `Decoding` that it heeds

    def __init__(self, declared: Declaration) -> None:
        self.declared = declared

    def check(self, job: Job) -> None:  # noqa: B027
        """Refuses a job in which this part's graph could not be built."""

    @abstractmethod
    def network(self) -> type["Network"]:
        """Imports PyTorch."""

    def graph_key(self, job: Job) -> list[Any]:
        """What the graph depends on, besides the model's source and the task."""
        return []


@dataclass(frozen=True)
class TrainedPart:
    network: Any
    setup: Setup
    data: Manifest | None = None  # the evaluation rows, while it is being scored


class LastPart(Part):
    """The product of its job. Its methods take the job's models in order, so this one last."""

    takes_from: str  # the task of the models that feed it
    predicts_alone = False  # without the models that feed it

    def generation_scores(self, parts: Sequence[TrainedPart]) -> Scores:
        """Scores that need generated text, and so the exported models."""
        return {}

    @abstractmethod
    def predict(
        self, rows: Sequence[Row], parts: Sequence[TrainedPart], decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        """One result for each row of the first model's text, as JSON."""
