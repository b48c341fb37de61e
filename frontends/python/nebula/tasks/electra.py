"""Pre-training with generators and a discriminator. The graphs are in `networks/electra.py`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nebula.data.columns import Columns, Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import TensorLayout
from nebula.job import Job
from nebula.tasks import long_text
from nebula.tasks.part import LastPart, Part, TrainedPart
from nebula.tasks.task import TEXT_COLUMNS, Decoding, Example, Featurizer, Setup, batches

if TYPE_CHECKING:
    from nebula.networks.network import Network


class _Corpus(Featurizer):
    """A text, or a text and its translation in one row. Masks are drawn in training."""

    usual_columns = (
        *(Columns((name,), in_pieces=True) for name in TEXT_COLUMNS),
        Columns(("source", "target")),
    )
    options = frozenset({"mask_probability"})

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {
            "input_ids": TensorLayout("sequence", tokenizer.pad_id),
            "attention_mask": TensorLayout("sequence"),
        }

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        # Files may differ in their columns.
        for texts, group in itertools.groupby(rows, lambda row: len(row.text)):
            if texts == 1:
                yield from (Example(inputs) for _, inputs in long_text.windows(group, setup))
            else:
                for batch in batches(group):
                    yield from map(Example, _cut(batch, setup))


class ElectraGenerator(Part):
    featurizer = _Corpus()

    def network(self) -> type["Network"]:
        from nebula.networks.electra import Generator

        return Generator

    def graph_key(self, job: Job) -> list[Any]:
        return [job.data.mask_probability]


class ElectraDiscriminator(LastPart):
    takes_from = "electra-generator"
    predicts_alone = True

    def network(self) -> type["Network"]:
        from nebula.networks.electra import Discriminator

        return Discriminator

    def predict(
        self, rows: Sequence[Row], parts: Sequence[TrainedPart], decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        import torch

        network, setup = parts[-1].network, parts[-1].setup
        for row in rows:
            (inputs,) = _cut([row], setup)
            ids = inputs["input_ids"]
            yield {
                "tokens": setup.tokenizer.hf.convert_ids_to_tokens(ids),
                "replaced": network.logits(torch.tensor([ids]))[0].sigmoid().tolist(),
            }


def _columns(rows: Sequence[Row]) -> list[list[str]]:
    texts = ([cell.text().strip() for cell in row.text] for row in rows)
    return [list(column) for column in zip(*texts, strict=True)]


def _cut(rows: Sequence[Row], setup: Setup) -> Iterator[Inputs]:
    encoded = setup.tokenizer.encode(_columns(rows), setup.max_length)
    for row, (inputs, is_cut) in zip(rows, encoded, strict=True):
        if is_cut:
            setup.tally.count(Event.TRUNCATED, row.place)
        yield inputs
