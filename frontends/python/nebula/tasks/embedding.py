"""Embeddings, with the losses of sentence-transformers.

An anchor is to find its own positive among all positives and negatives of the batch (their
MultipleNegativesRankingLoss). The cosine of a scored pair is to equal its score
(CosineSimilarityLoss).
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nebula import cache
from nebula.data.columns import Columns, Row, RowReader
from nebula.data.manifest import Manifest
from nebula.data.records import Cell, column_key, parse_number, quote, quote_all
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs
from nebula.data.writer import TensorLayout
from nebula.job import Job
from nebula.models.pooling import Pooling, unit_length
from nebula.tasks import metrics
from nebula.tasks.own_loss import PREDICTIONS, Marks, Measure, OwnLoss, Tensors
from nebula.tasks.sentences import PAIRS
from nebula.tasks.task import TEXT_COLUMNS, Decoding, Example, Model, Scores, Setup, batches

_SCALE = 20
_SIDES = ("", "positive_", "negative_")  # what the names of each text's tensors and axis start with
_INPUTS = ("input_ids", "attention_mask")
RETRIEVAL_PAIRS = (("anchor", "positive"), ("query", "positive"), ("query", "document"))
_PAIRS = (*RETRIEVAL_PAIRS, *PAIRS, ("question", "answer"))
_NEGATIVES = re.compile(r"(hard[_ ]?)?neg(ative)?s?([_ ]?\d+)?")


class Embedding(OwnLoss):
    auto_class = "AutoModel"
    usual_columns = tuple(
        Columns(pair, label) for label in ("score", "similarity", "label", None) for pair in _PAIRS
    )
    further_columns = ("negative",)
    options = frozenset({"label", "prefix"})
    sees_whole_batch = True

    @property
    def prediction_columns(self) -> Sequence[Columns]:
        return [
            *map(Columns, _PAIRS),
            *(Columns((name,)) for name in (*TEXT_COLUMNS, "anchor", "query")),
        ]

    def usual_length(self, job: Job) -> int:
        return Pooling.of(job).length or self.default_length

    def graph_inputs(self, manifest: Manifest) -> dict[str, tuple[str, str | int]]:
        texts = {s + name: ("batch", f"{s}sequence") for s in _sides(manifest) for name in _INPUTS}
        return {**texts, "labels": ("batch", 1)}

    def graph_key(self, job: Job, manifest: Manifest) -> object:
        files = [cache.file_digest(file) for file in Pooling.of(job).files()]
        return [self.graph_inputs(manifest), self.output_names(manifest), files]

    def output_names(self, data: Manifest) -> list[str]:
        return ["loss", PREDICTIONS] if _is_scored(data.preparation) else super().output_names(data)

    def _logits(self, outputs: Any, inputs: Mapping[str, Any]) -> Any:
        return outputs.last_hidden_state

    def measure(self, job: Job, data: Manifest, folder: Path | None = None) -> Measure:
        pooling = Pooling.of(job, folder)

        def measure(model: Any, inputs: Tensors, marks: Marks) -> Tensors:
            import torch

            texts = [{name: inputs[side + name] for name in _INPUTS} for side in _sides(data)]
            vectors = [
                unit_length(pooling.apply(self.logits(model, text), text["attention_mask"]))
                for text in texts
            ]
            labels, joined = inputs["labels"], torch.cat(vectors, 1)
            if _is_scored(data.preparation):
                error = (vectors[0] * vectors[1]).sum(1) - labels[:, 0]
                return {"loss": error * error, PREDICTIONS: joined}
            # The label is 1, and so marks the rows of the whole batch that are there.
            batch = marks.whole_batch(torch.cat([joined, labels], 1))
            means = _ranking_loss(
                batch[:, :-1].reshape(batch.shape[0], len(texts), -1), batch[:, -1]
            )
            return {**{n: it * labels[:, 0] for n, it in means.items()}, PREDICTIONS: joined}

        return measure

    def layouts_for(self, setup: Setup) -> dict[str, TensorLayout]:
        if "texts" not in setup.facts:
            setup.facts.update(self._survey(setup))
        padding = {"input_ids": setup.tokenizer.pad_id, "attention_mask": 0}
        return {"labels": TensorLayout(real=True)} | {
            side + name: TensorLayout(f"{side}sequence", padding[name])
            for side in _SIDES[: setup.facts["texts"]]
            for name in _INPUTS
        }

    def _survey(self, setup: Setup) -> dict[str, Any]:
        job = setup.job
        files = list(filter(Path.is_file, job.data.train)) or job.data.eval
        rows = RowReader(job, self.usual_columns).rows(files)
        first = next(rows)
        _check_negatives(first, job)
        if not first.cell(job.task_key("data.negative")).is_empty():
            if job.data.label:
                raise job.error("data.label", "rows with a negative are ranked, and take no score")
            return {"texts": 3}
        if not first.has_label_column:
            return {"texts": 2}
        scores = {parse_number(str(row.label.value)) or 0 for row in itertools.chain([first], rows)}
        if scores - {-1} == {0, 1, 2} and first.label.column == "label" and not job.data.label:
            raise first.label.error(
                "has only 0, 1 and 2, which look like classes. If 2 does mean most alike, say "
                'label = "label" under [data]; if not, keep the pairs that agree, with no label'
            )
        if (top := max(map(abs, scores))) > 1:
            setup.tally.remark(f"the scores are divided by the highest, {top:g}, to suit a cosine")
        return {"texts": 2, "top_score": max(top, 1)}

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        self.layouts_for(setup)
        negative, count = setup.job.task_key("data.negative"), setup.facts["texts"]
        pooling, is_scored = Pooling.of(setup.job, setup.tokenizer.folder), _is_scored(setup.facts)

        def checked() -> Iterator[tuple[list[Cell], float]]:
            for row in rows:
                with setup.tally.broken.catching():
                    cells = [*row.text, row.cell(negative)]
                    if count == 2 and (
                        row.has_label_column != is_scored or not cells[2].is_empty()
                    ):
                        raise row.place.error(
                            "the row has other columns than the first; "
                            "give all a score, a negative, or neither"
                        )
                    if empty := next(filter(Cell.is_empty, cells[:count]), None):
                        raise empty.error("is empty; fill it, or remove the row")
                    yield (
                        cells[:count],
                        row.label.number() / setup.facts["top_score"] if is_scored else 1.0,
                    )

        for batch in batches(checked()):
            columns = zip(*(cells for cells, _ in batch), strict=True)
            sides = [_tokens(cells, i > 0, pooling, setup) for i, cells in enumerate(columns)]
            for (_, label), *texts in zip(batch, *sides, strict=True):
                named = zip(_SIDES, texts, strict=False)
                yield Example(
                    {s + n: text[n] for s, text in named for n in _INPUTS} | {"labels": [label]}
                )

    def write_beside(self, job: Job, out: Path) -> None:
        Pooling.of(job).write(out)

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        first, *others = np.split(predictions, len(_sides(data)), axis=1)
        if _is_scored(data.preparation):
            return metrics.regression_scores(
                data.tensor("eval", "labels"), (first * others[0]).sum(1)
            )
        return metrics.retrieval_scores(first, np.concatenate(others))

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        import torch

        pooling = Pooling.of(setup.job, setup.tokenizer.folder)
        for row in rows:
            texts = [_tokens([it], i > 0, pooling, setup)[0] for i, it in enumerate(row.text)]
            vectors = []
            for text, states in zip(texts, model.logits(texts), strict=True):
                own = torch.from_numpy(states[None, : len(text["input_ids"])])
                vectors.append(pooling.apply(own, torch.ones(own.shape[:2])))
            if len(vectors) == 1:
                yield {"embedding": vectors[0][0].tolist()}
            else:
                yield {"similarity": torch.cosine_similarity(*vectors).item()}


def _sides(data: Manifest) -> list[str]:
    return [side for side in _SIDES if f"{side}input_ids" in data.tensor_names]


def _is_scored(facts: Mapping[str, Any]) -> bool:
    return "top_score" in facts


def _check_negatives(row: Row, job: Job) -> None:
    name = job.task_key("data.negative")
    if column_key(name) in row.fields:
        return
    if "negative" in job.data.task_keys:
        raise job.error(
            "data.negative",
            f"{row.place.path} has no column {quote(name)}; it has {quote_all(list(row.fields))}",
        )
    if unread := [key for key in row.fields if _NEGATIVES.fullmatch(key)]:
        raise row.place.error(
            f"negatives in {quote_all(unread)} would not be read; a row has one, so name its "
            "column as negative under [data]"
        )


def _tokens(
    cells: Sequence[Cell], is_document: bool, pooling: Pooling, setup: Setup
) -> list[Inputs]:
    own = setup.job.task_key("data.document_prefix") if is_document else None
    prefix = (setup.prefix or pooling.prompt) if own is None else own
    texts = [prefix + cell.text() for cell in cells]
    texts = [text.lower() if pooling.is_lowercase else text for text in texts]
    encoded = setup.tokenizer.encode([texts], setup.max_length)
    for cell, (_, is_cut) in zip(cells, encoded, strict=True):
        if is_cut:
            setup.tally.count(Event.TRUNCATED, cell.place)
    return [{name: inputs[name] for name in _INPUTS} for inputs, _ in encoded]


def _ranking_loss(vectors: Any, is_there: Any) -> Tensors:
    """`vectors` has each row's anchor, and then its candidates."""
    anchors, candidates = vectors[:, 0], vectors[:, 1:]
    scores = _SCALE * anchors @ candidates.flatten(0, 1).T
    absent = (1 - is_there)[:, None].expand(-1, candidates.shape[1]).flatten()
    scores = scores - 1e4 * absent
    own = _SCALE * (anchors * candidates[:, 0]).sum(1)
    top = scores.amax(1).detach()
    losses = top + (scores - top[:, None]).exp().sum(1).log() - own
    hits = (own > top - 1e-4).float()
    share = is_there / is_there.sum()
    return {"loss": (losses * share).sum(), "accuracy": (hits * share).sum()}
