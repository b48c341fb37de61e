"""Text to text with an encoder and a decoder, as in translation and summarization."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nebula import console
from nebula.data.columns import Columns, Row
from nebula.data.languages import set_languages
from nebula.data.manifest import Manifest
from nebula.data.positions import side_config
from nebula.data.tally import Event
from nebula.data.tokenizer import Inputs, Tokenizer
from nebula.data.writer import IGNORED, TensorLayout
from nebula.tasks import metrics
from nebula.tasks.task import Decoding, Example, Model, Scores, Setup, Task, batches, perplexity

_GENERATION_ROWS = 32
# These start their decoder with the target's last token, which in mBART is its language. The rule
# is that of `prepare_decoder_input_ids_from_labels`, which cannot be called without PyTorch.
_START_WITH_LAST = ("fsmt", "mbart", "plbart")


class Seq2Seq(Task):
    auto_class = "AutoModelForSeq2SeqLM"
    usual_columns = tuple(
        Columns((source,), target)
        for source, target in (
            ("source", "target"),
            ("src", "tgt"),
            ("input", "output"),
            ("input", "target"),
            ("input_text", "target_text"),
            ("prompt", "completion"),
            ("question", "answer"),
            ("article", "highlights"),
            ("document", "summary"),
            ("dialogue", "summary"),
            ("text", "summary"),
            ("text", "target"),
        )
    )
    options = frozenset(
        {"label", "max_target_length", "prefix", "source_language", "target_language"}
    )
    generates = True
    scores_generated_text = True

    def graph_inputs(self, manifest: Manifest) -> dict[str, tuple[str, str | int]]:
        # The decoder needs no mask: it looks only to the left, and padding is on the right.
        return {**super().graph_inputs(manifest), "decoder_input_ids": ("batch", "target_sequence")}

    def layouts(self, tokenizer: Tokenizer) -> dict[str, TensorLayout]:
        return {
            "input_ids": TensorLayout("sequence", tokenizer.pad_id),
            "attention_mask": TensorLayout("sequence"),
            "decoder_input_ids": TensorLayout("target_sequence", tokenizer.pad_id),
            "labels": TensorLayout("target_sequence", IGNORED),
        }

    def encode(self, rows: Iterable[Row], setup: Setup) -> Iterator[Example]:
        start, *forced = _decoder_prompt(setup)
        if setup.job.data.target_language:
            setup.facts["source_language"] = setup.job.data.source_language
            setup.facts["target_language"] = setup.job.data.target_language
            setup.facts.update(
                {"forced_bos_id": forced[0]} if forced else {"decoder_start_id": start}
            )
        for batch in batches(rows):
            texts = [row.label.text() for row in batch]
            targets = setup.tokenizer.encode([texts], _target_length(setup), target=True)
            for row, inputs, (target, cut) in zip(
                batch, _sources(batch, setup), targets, strict=True
            ):
                if row.label.is_empty():
                    raise row.label.error("is empty; give the row a target text, or remove it")
                if cut:
                    setup.tally.count(Event.TARGET_TRUNCATED, row.place)
                labels = target["input_ids"]
                tensors = {**inputs, "decoder_input_ids": [start, *labels[:-1]], "labels": labels}
                yield Example(tensors, row.label.text())

    def loss_scores(self, loss: float) -> Scores:
        return perplexity(loss)

    def generation_scores(self, data: Manifest, model: Model, setup: Setup) -> Scores:
        ids, lengths = data.tensor("eval", "input_ids"), data.tensor("eval", "lengths.sequence")
        references = data.references()
        given = 2 if "forced_bos_id" in data.preparation else 1
        prompt = data.tensor("eval", "decoder_input_ids", slice(1))[0, :given].tolist()
        # Rows of like length finish together, and corpus scores do not depend on order.
        order = lengths.argsort(kind="stable").tolist()
        outputs: list[str] = []
        with console.progress("Generating text for BLEU", len(order)) as advance:
            for batch in batches(order, _GENERATION_ROWS):
                sources = [ids[row, : lengths[row]].tolist() for row in batch]
                inputs = [{"input_ids": s, "attention_mask": [1] * len(s)} for s in sources]
                outputs += _generate(inputs, prompt, model, setup, Decoding())
                advance(len(batch))
        return metrics.translation_scores(outputs, [references[row] for row in order])

    def predict(
        self, rows: Sequence[Row], model: Model, setup: Setup, decoding: Decoding
    ) -> Iterator[dict[str, Any]]:
        prompt = _decoder_prompt(setup)
        for batch in batches(_sources(rows, setup), _GENERATION_ROWS):
            yield from ({"text": text} for text in _generate(batch, prompt, model, setup, decoding))


def _decoder_prompt(setup: Setup) -> list[int]:
    """The token that starts the decoder, and then the target's language if that comes first."""
    tokenizer = setup.tokenizer
    set_languages(setup.job, tokenizer)
    ((empty, _),) = tokenizer.encode([[""]], setup.max_length, target=True)
    marks = empty["input_ids"]
    start = marks[-1] if tokenizer.config.model_type in _START_WITH_LAST else _start(tokenizer)
    is_marked_first = setup.job.data.target_language and marks[0] != tokenizer.eos_id
    return [start, marks[0]] if is_marked_first else [start]


def _start(tokenizer: Tokenizer) -> int:
    config, decoder = tokenizer.config, side_config(tokenizer.config, "decoder")
    start = getattr(config, "decoder_start_token_id", None)
    if start is None and config.is_encoder_decoder and decoder is not config:
        start = getattr(decoder, "bos_token_id", None)
    if start is None:
        raise tokenizer.error(
            "seq2seq needs an encoder-decoder model with a decoder_start_token_id, such as T5; "
            "for a decoder alone use the task causal-lm"
        )
    return int(start)


def _target_length(setup: Setup) -> int:
    limit = setup.tokenizer.target_position_limit or setup.max_length
    return setup.job.data.max_target_length or min(setup.max_length, limit)


def _sources(rows: Sequence[Row], setup: Setup) -> Iterator[Inputs]:
    texts = [setup.prefix + row.text[0].text() for row in rows]
    for row, (inputs, cut) in zip(
        rows, setup.tokenizer.encode([texts], setup.max_length), strict=True
    ):
        if cut:
            setup.tally.count(Event.TRUNCATED, row.place)
        yield {name: inputs[name] for name in ("input_ids", "attention_mask")}


def _generate(
    sources: Sequence[Inputs], prompt: list[int], model: Model, setup: Setup, decoding: Decoding
) -> list[str]:
    length = decoding.max_new_tokens or _target_length(setup)
    if limit := setup.tokenizer.target_position_limit:
        length = min(length, limit + 1 - len(prompt))
    rows = [{**source, "decoder_input_ids": prompt} for source in sources]
    outputs = model.generate(rows, replace(decoding, max_new_tokens=length))
    return [setup.tokenizer.decode(ids).strip() for ids in outputs]
