"""Classification and regression: one label for a text, or for a pair of texts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from nebula.data.columns import Columns, Row
from nebula.data.manifest import Manifest
from nebula.data.records import Cell
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import TensorLayout
from nebula.models import pooling
from nebula.tasks import metrics
from nebula.tasks.task import TEXT_COLUMNS, Decoding, Example, Model, Scores, Setup, Task, batches

PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("query", "passage"),
)


def columns_with(*labels: str) -> list[Columns]:
    texts = (*PAIRS, *((name,) for name in TEXT_COLUMNS))
    return [Columns(text, label) for label in labels for text in texts]


def _state_at_last_end(model: Any, inputs: Mapping[str, Any]) -> Any:
    """What BART and T5 classify: the decoder's state at a row's last end token, or failing that at
    its last token. Their own code selects it in a shape that depends on the data."""
    import torch

    ids = inputs["input_ids"]
    # T5's base model does not make the decoder's input itself.
    shifted = (
        {"decoder_input_ids": model._shift_right(ids)} if hasattr(model, "_shift_right") else {}
    )
    states = model.base_model(**inputs, **shifted, use_cache=False)[0]
    positions = torch.arange(ids.shape[1])
    ranks = (positions + ids.shape[1] * (ids == model.config.eos_token_id)).float()
    ranks = ranks * inputs["attention_mask"] if "attention_mask" in inputs else ranks
    is_chosen = positions == ranks.argmax(1, keepdim=True)
    return (states * is_chosen[:, :, None]).sum(1)


class SentenceTask(Task):
    auto_class = "AutoModelForSequenceClassification"

    def model_config(self, manifest: Manifest) -> dict[str, Any]:
        # A decoder classifies from its last token, which it finds by the padding after it.
        pad_id = manifest.preparation.get("pad_id")
        return super().model_config(manifest) | ({} if pad_id is None else {"pad_token_id": pad_id})

    def logits(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        if model.config.is_encoder_decoder and hasattr(model, "classification_head"):
            return model.classification_head(_state_at_last_end(model, inputs))
        return super().logits(model, inputs)

    def _inputs(self, rows: Sequence[Row], setup: Setup) -> Iterator[Inputs]:
        texts = ([cell.text() for cell in row.text] for row in rows)
        first, *second = map(list, zip(*texts, strict=True))
        columns = [[setup.prefix + text for text in first], *second]
        for row, (inputs, cut) in zip(
            rows, setup.tokenizer.encode(columns, setup.max_length), strict=True
        ):
            if cut:
                setup.tally.count(Event.TRUNCATED, row.place)
            yield inputs

    def _labelled(self, rows: Iterable[Row], setup: Setup) -> Iterator[tuple[Row, Inputs]]:
        for batch in batches(rows):
            yield from zip(batch, self._inputs(batch, setup), strict=True)


class Classification(SentenceTask):
    usual_columns = columns_with(
        "label", "labels", "class", "category", "sentiment", "target", "gold_label", "is_duplicate"
    )
    options = frozenset({"label", "label_names", "prefix"})

    def model_config(self, manifest: Manifest) -> dict[str, Any]:
        return {**super().model_config(manifest), "problem_type": "single_label_classification"}

    def logits(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        """One logit z counts as [0, z], whose cross-entropy is the binary cross-entropy of z."""
        import torch

        logits = super().logits(model, inputs)
        if model.config.num_labels == 1:
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {**super().layouts(tokenizer), "labels": TensorLayout()}

    def class_cells(self, row: Row) -> Sequence[Cell]:
        return [row.label]

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for row, inputs in self._labelled(rows, setup):
            yield Example({**inputs, "labels": setup.classes.index(row.label)})

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        labels = data.tensor("eval", "labels")
        return metrics.class_scores(labels, predictions, len(data.label_names or ()))

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        for logits in model.logits(list(self._inputs(rows, setup))):
            best = int(logits.argmax())
            yield {
                "label": setup.classes.names[best],
                "score": float(metrics.softmax(logits)[best]),
            }


class Regression(SentenceTask):
    usual_columns = columns_with("label", "labels", "score", "target", "rating", "value")
    options = frozenset({"label", "prefix"})

    def model_config(self, manifest: Manifest) -> dict[str, Any]:
        return {**super().model_config(manifest), "num_labels": 1, "problem_type": "regression"}

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {**super().layouts(tokenizer), "labels": TensorLayout(real=True)}

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        is_embedder = pooling.is_described(setup.tokenizer.folder)
        for row, inputs in self._labelled(rows, setup):
            if is_embedder and len(row.text) == 2:
                setup.tally.remark(
                    "the source is an embedding model, but regression reads a pair as one text; "
                    'to score pairs by the cosine of their embeddings, set task = "embedding"'
                )
            yield Example({**inputs, "labels": [row.label.number()]})

    def prediction_scores(self, data: Manifest, predictions: NDArray[Any]) -> Scores:
        return metrics.regression_scores(data.tensor("eval", "labels"), predictions)

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        for logits in model.logits(list(self._inputs(rows, setup))):
            yield {"value": logits.item()}
