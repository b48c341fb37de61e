"""Translation with adapters in two frozen models. The graphs are in `networks/abnet.py`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nebula import console
from nebula.data.columns import Columns, Row
from nebula.data.tally import Event
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.data.writer import TensorLayout
from nebula.job import Job
from nebula.models import hub
from nebula.tasks import metrics
from nebula.tasks.part import LastPart, Part, TrainedPart
from nebula.tasks.task import Decoding, Example, Featurizer, Scores, Setup, batches

if TYPE_CHECKING:
    from nebula.networks.network import Network

# A batch's logits grow with its tokens times the vocabulary.
_TRANSLATION_TOKENS = 1024


class _Side(Featurizer):
    """One language of a parallel text. Each cloud prepares its own, so no row may be left out."""

    is_paired = True

    def __init__(self, columns: Sequence[str], prefix: str, axis: str, is_target: bool) -> None:
        self.usual_columns = tuple(Columns((name,)) for name in columns)
        self._prefix = prefix
        self._axis = axis
        self._is_target = is_target

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {
            f"{self._prefix}input_ids": TensorLayout(self._axis, tokenizer.pad_id),
            f"{self._prefix}attention_mask": TensorLayout(self._axis),
        }

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        for batch in batches(rows):
            texts = [row.text[0].text().strip() for row in batch]
            encoded = setup.tokenizer.encode([texts], setup.max_length)
            for row, text, (inputs, is_cut) in zip(batch, texts, encoded, strict=True):
                if is_cut:
                    setup.tally.count(Event.TRUNCATED, row.place)
                tensors = {self._prefix + name: values for name, values in inputs.items()}
                yield Example(tensors, text if self._is_target else None)


class AbnetEncoder(Part):
    featurizer: Featurizer = _Side(("source", "src", "text"), "", "sequence", is_target=False)

    def network(self) -> type["Network"]:
        from nebula.networks.abnet import Encoder

        return Encoder

    def graph_key(self, job: Job) -> list[Any]:
        return [job.task_key("model.adapter_width")]


class AbnetDecoder(LastPart):
    featurizer = _Side(("target", "tgt", "text"), "decoder_", "target_sequence", is_target=True)
    takes_from = "abnet-encoder"
    generates = True
    decoding_flags = frozenset({"beams", "rounds"})

    def check(self, job: Job) -> None:
        if [producer.model.task for producer in job.producers] != [self.takes_from]:
            raise job.error("model.from", f"{job.model.task} takes from one {self.takes_from}")

    def network(self) -> type["Network"]:
        from nebula.networks.abnet import Decoder

        return Decoder

    def graph_key(self, job: Job) -> list[Any]:
        sources = [hub.description_digest(tokenizer_folder(other)) for other in job.producers]
        return [job.task_key("model.adapter_width"), sources]

    def generation_scores(self, parts: Sequence[TrainedPart]) -> Scores:
        source, target = (part.data for part in parts)
        assert source and target
        ids, lengths = source.tensor("eval", "input_ids"), source.tensor("eval", "lengths.sequence")
        sources = [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)]
        outputs = [""] * len(sources)
        with console.progress("Translating for BLEU", len(sources)) as advance:
            for row, text in _translate(sources, parts, Decoding()):
                outputs[row] = text
                advance(1)
        tokenizer = parts[-1].setup.tokenizer
        is_uncased = tokenizer.hf.tokenize("A") == tokenizer.hf.tokenize("a")
        return metrics.translation_scores(outputs, target.references(), lowercase=is_uncased)

    def predict(
        self, rows: Sequence[Row], parts: Sequence[TrainedPart], decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        examples = AbnetEncoder.featurizer.encode(rows, parts[0].setup)
        sources = [example.tensors["input_ids"] for example in examples]
        yield from ({"text": text} for _, text in sorted(_translate(sources, parts, decoding)))


def _translate(
    sources: Sequence[Any], parts: Sequence[TrainedPart], decoding: Decoding
) -> Iterator[tuple[int, str]]:
    """Each row's number and translation. Rows of one length go together, and need no padding."""
    import torch

    from nebula.networks import mask_predict

    encoder, decoder = parts
    hf = decoder.setup.tokenizer.hf
    for length in sorted(set(map(len, sources))):
        alike = (row for row, source in enumerate(sources) if len(source) == length)
        for rows in batches(alike, max(1, _TRANSLATION_TOKENS // length)):
            ids = torch.tensor([sources[row] for row in rows])
            translations = mask_predict.translate(
                decoder.network,
                encoder.network.run({"input_ids": ids, "attention_mask": torch.ones_like(ids)}),
                decoder.setup.max_length,
                decoding.beams or mask_predict.LENGTHS,
                decoding.rounds or mask_predict.ROUNDS,
            )
            # WordPiece forgets where the spaces were, and writes "don ' t".
            texts = hf.batch_decode(translations, clean_up_tokenization_spaces=True)
            yield from zip(rows, map(str.strip, texts), strict=True)
