"""What a tokenizer cannot write, and what its model cannot take."""

import json

import pytest
import torch
import transformers

from nebula.data import positions
from nebula.data.tokenizer import Tokenizer
from nebula.errors import InputError
from text_tasks import make_job, write_description

THAI = "หนังเรื่องนี้ดีมาก"
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}


def texts(*values):
    return [{"text": text, "label": index % 2} for index, text in enumerate(values)]


def test_unknown_tokens_are_counted(prepared, capsys):
    rows = texts("the film was good " * 9, "a \N{SNOWMAN} film", "x" * 101, "a [UNK] film", "жук")
    assert prepared("classification", rows).preparation["counts"]["train"] == {"unknown_tokens": 2}
    assert 'unknown token (first at train.jsonl:2: "\N{SNOWMAN}")' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "records", "column"),
    [
        ("classification", texts("good", THAI), "text"),
        ("token-classification", [{"tokens": ["a", THAI], "tags": [0, 1]}], "tokens"),
        ("seq2seq", [{"source": "the city " * 20, "target": THAI}], "target"),
        ("seq2seq", [{"source": "an empty object", "target": "{}"}], "target"),
        ("token-classification", [{"tokens": json.dumps(["a", THAI]), "tags": "O X"}], "tokens"),
    ],
)
def test_a_column_that_is_mostly_lost_is_refused(prepared, task, records, column):
    with pytest.raises(InputError, match=rf'train.jsonl:\d: column "{column}" .* unknown token'):
        prepared(task, records)


def test_a_tokenizer_of_bytes_loses_nothing(prepared, description):
    data = prepared("classification", texts("a<|endoftext|>", THAI), source=description("gpt2"))
    assert data.preparation["counts"]["train"] == {}


def test_a_token_beyond_the_embeddings_matters_only_where_it_occurs(prepared, tmp_path):
    source = write_description("gpt2", tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_special_tokens({"pad_token": "<spare>"})
    tokenizer.save_pretrained(source)
    data = prepared("classification", texts("a", "the good film"), source=source)
    assert data.tensor("train", "input_ids").max() < tokenizer.pad_token_id
    with pytest.raises(InputError, match=r'train.jsonl:2: the token "<spare>" has the id'):
        prepared("classification", texts("a", "a <spare>"), source=source)


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5", "llama", "roberta"])
def test_a_model_without_a_tokenizer_is_told_so(prepared, tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="bare has no tokenizer files"):
        prepared("classification", texts("a", "b"), source=tmp_path / "bare")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_as_its_tokenizer_would_cut_it(description, side):
    tokenizer = Tokenizer(make_job("model", "classification", "a.csv"), description("bert"))
    tokenizer.hf.truncation_side = side
    column = ["who " + "the film " * 9000 + "paris", "a" + " " * 70_000 + "good film"]
    expected = tokenizer.hf(column, truncation=True, max_length=9)["input_ids"]
    found = [(inputs["input_ids"], is_cut) for inputs, is_cut in tokenizer.encode([column], 9)]
    assert found == list(zip(expected, [True, False], strict=True))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("gpt2", {}),
        ("opt", {"word_embed_proj_dim": 8}),
        ("mpnet", {}),
        ("roberta", {}),
        ("roberta", {"pad_token_id": 0}),
        ("xlm-roberta", {}),
        ("camembert", {}),
        ("data2vec-text", {}),
        ("esm", {"pad_token_id": 1}),
    ],
)
def test_the_position_limit_is_the_longest_row_that_the_model_takes(family, options):
    config = transformers.AutoConfig.for_model(
        family, max_position_embeddings=12, **SMALL, **options
    )
    model, limit = transformers.AutoModel.from_config(config), positions.limit(config, "encoder")
    model(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, limit + 1), 5))


def test_each_side_has_its_own_limit(prepared, tmp_path):
    joined = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.RobertaConfig(max_position_embeddings=20),
        transformers.BertConfig(max_position_embeddings=7),
    )
    assert [positions.limit(joined, side) for side in ("encoder", "decoder")] == [18, 7]

    source = write_description("t5", tmp_path / "model")
    limits = {"max_encoder_position_embeddings": 16, "max_decoder_position_embeddings": 6}
    transformers.LEDConfig(**limits).save_pretrained(source)
    records = [{"source": "a " * 30, "target": "a " * 30}]
    data = prepared("seq2seq", records, source=source)
    assert [data.tensor("train", name).shape[1] for name in ("input_ids", "labels")] == [16, 6]
    with pytest.raises(InputError, match="max_target_length is 7; the model takes at most 6"):
        prepared("seq2seq", records, source=source, max_target_length=7)
