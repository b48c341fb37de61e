"""Language codes, the decoder's inputs, and what greedy means."""

import string

import pytest
import torch
import transformers

from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from nebula.tasks import TASKS, preparation
from nebula.tasks.engines import TransformersEngine
from nebula.tasks.splits import Splits
from nebula.tasks.task import Decoding
from text_tasks import write_description, write_model

TASK = TASKS["seq2seq"]
RECORDS = [{"source": "warmes brot", "target": "pain chaud"}]
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
LANGUAGES = {
    "nllb": {"source_language": "deu_Latn", "target_language": "fra_Latn"},
    "mbart": {"source_language": "de_DE", "target_language": "fr_XX"},
    "mbart50": {"source_language": "de_DE", "target_language": "fr_XX"},
}


def write_translator(family, folder):
    scored = [(piece, -1.0) for piece in PIECES]
    if family == "nllb":
        vocabulary = {piece: index for index, piece in enumerate(PIECES)}
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    else:
        kind = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
        tokenizer = kind(vocab=scored)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = (transformers.M2M100Config if family == "nllb" else transformers.MBartConfig)(
        vocab_size=len(tokenizer),
        d_model=8,
        init_std=1.0,
        decoder_start_token_id=None if family == "mbart" else 2,
        forced_eos_token_id=None,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
    )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return write_model(folder, TASK)


def translate(job, folder):
    setup = preparation.make_setup(job, Tokenizer(job, folder))
    engine = TransformersEngine(folder, TASK, setup.tokenizer.pad_id, {})
    (result,) = TASK.predict(list(Splits(job).all_rows("train")), engine, setup, Decoding(8))
    return result["text"]


@pytest.mark.parametrize("family", LANGUAGES)
def test_languages_are_marked_as_transformers_marks_them(job_for, tmp_path, family):
    folder = write_translator(family, tmp_path / "model")
    job = job_for("seq2seq", RECORDS, source=folder, **LANGUAGES[family])
    data = preparation.prepare_cached(job)

    source, target = LANGUAGES[family].values()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, src_lang=source, tgt_lang=target)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    batch = tokenizer(["warmes brot"], text_target=["pain chaud"], return_tensors="pt")
    tensors = {
        name: torch.tensor(data.tensor("train", name).tolist()) for name in data.tensor_names
    }
    assert all(torch.equal(tensors[name], batch[name]) for name in ("input_ids", "labels"))
    shifted = model(**{name: tensors[name] for name in ("input_ids", "decoder_input_ids")})
    assert torch.equal(shifted.logits, model(**batch).logits)

    code = tokenizer.convert_tokens_to_ids(target)
    fact = "decoder_start" if family == "mbart" else "forced_bos"
    assert data.preparation[f"{fact}_id"] == code
    options = {f"{fact}_token_id": code, "max_new_tokens": 8 if family == "mbart" else 9}
    (expected,) = model.generate(batch["input_ids"], **options)
    assert translate(job, folder) == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_missing_and_wrong_languages_are_refused(prepared, tmp_path):
    folder = write_translator("nllb", tmp_path / "model")
    with pytest.raises(InputError, match=r"set source_language and target_language .*ace_Arab"):
        prepared("seq2seq", RECORDS, source=folder, source_language="deu_Latn")
    with pytest.raises(InputError, match=r'no language "de"; .* "deu_Latn"'):
        prepared("seq2seq", RECORDS, source=folder, source_language="de", target_language="fr")
    with pytest.raises(InputError, match="has no language codes"):
        prepared("seq2seq", RECORDS, **LANGUAGES["nllb"])


def test_greedy_output_ignores_the_models_generation_settings(job_for, tmp_path):
    folder = write_model(write_description("t5", tmp_path / "model"), TASK)
    job = job_for("seq2seq", RECORDS, source=folder)
    plain = translate(job, folder)
    settings = {"no_repeat_ngram_size": 1, "min_length": 8, "repetition_penalty": 9.0}
    settings |= {"num_beams": 3, "num_return_sequences": 2, "suppress_tokens": [0]}
    transformers.GenerationConfig.from_pretrained(folder, **settings).save_pretrained(folder)
    assert translate(job, folder) == plain
