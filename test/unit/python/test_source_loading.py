"""The model that a job starts from: which of its source's weights it keeps, and which it draws."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import LLAMA, Family
from nebula.data.manifest import Manifest
from nebula.errors import InputError
from nebula.job import Data, Job, Model, Train
from nebula.models import (
    heads,
    hub,
    pytorch_first_release,
    pytorch_loading,
    pytorch_shapes,
    source_head,
)
from nebula.models.source import tokenizer_files
from nebula.tasks import TASKS

SMALL = {"intermediate_size": 48, "max_position_embeddings": 32}
MOODS = ["sad", "calm", "glad"]
T5 = {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0}


def save(folder, model_type="bert", task="classification", names=None, **config):
    if names:
        config |= {"num_labels": len(names), "id2label": dict(enumerate(names))}
    model = Family(model_type, task, (T5 if model_type == "t5" else SMALL) | config).build()
    model.save_pretrained(folder)
    return model


def job_of(folder, task="classification", **data):
    return Job(folder / "job.toml", Model(str(folder), task), Data(**data), Train())


def load(folder, task="classification", names=None, listed=False):
    job = job_of(folder, task, label_names=names if listed else None)
    head = heads.choose(job, Manifest(folder, {}, names, {}))
    return pytorch_loading.load(job, TASKS[task].auto_class, head, folder)


def edit_weights(folder, edit):
    file = folder / "model.safetensors"
    save_file(edit(load_file(file)), file, metadata={"format": "pt"})


def remove(folder, part):
    edit_weights(folder, lambda weights: {n: w for n, w in weights.items() if part not in n})


def origins(layer, source):
    """For each output of `layer`, the output of `source` that it equals."""

    def rows(of):
        return torch.cat([of.weight, of.bias[:, None]], dim=1).tolist()

    known = rows(source)
    return [known.index(row) if row in known else None for row in rows(layer)]


UNNAMED = source_head.unnamed(3)


@pytest.mark.parametrize(
    ("stored", "names", "listed", "rows", "said"),
    [
        (MOODS, MOODS, False, [0, 1, 2], "kept"),
        (MOODS, ["Glad", "sad", "CALM"], True, [2, 0, 1], "by its name"),
        (MOODS, ["glad", "sad"], False, [2, 0], 'loses "calm"'),
        (MOODS, ["angry", *MOODS], False, [None, 0, 1, 2], 'extended by "angry"'),
        (MOODS, ["angry", "glad", "sad"], False, [None, 2, 0], 'loses "calm"'),
        (MOODS, ["cat", "dog", "fox"], False, [None] * 3, "a new one is drawn"),
        (MOODS, ["cat", "dog", "fox"], True, [None] * 3, "a new one is drawn"),
        (MOODS, ["0", "1", "2"], False, [0, 1, 2], '0 is "sad"'),
        (MOODS, ["0", "1"], False, [None] * 2, "a new one is drawn"),
        (MOODS, ["1", "2", "3"], False, [None] * 3, "a new one is drawn"),
        (["3", "2", "1"], ["1", "2", "3"], False, [2, 1, 0], "by its name"),
        (UNNAMED, ["2", "0", "1"], True, [2, 0, 1], "the labels number its classes"),
        (UNNAMED, MOODS, False, [None] * 3, "list them in data.label_names"),
        (UNNAMED, MOODS, True, [0, 1, 2], "order of label_names"),
        (["LABEL_0"], ["yes", "no"], True, [0, None], 'that of "yes"'),
        (["LABEL_0"], ["cat", "dog"], False, [None] * 2, "a new one is drawn"),
        (["toxic"], ["irrelevant", "relevant"], False, [None] * 2, "a new one is drawn"),
    ],
)
def test_a_class_starts_from_the_output_that_means_it(stored, names, listed, rows, said, tmp_path):
    source = save(tmp_path, names=stored)
    loaded = load(tmp_path, names=names, listed=listed)
    assert origins(loaded.model.classifier, source.classifier) == rows
    assert list(loaded.model.config.id2label.values()) == names
    assert bool(loaded.record.fresh) == (None in rows)
    assert loaded.head == ["classifier.bias", "classifier.weight"]
    (remark,) = loaded.record.notes + loaded.record.warnings
    assert said in remark
    for name, weight in source.bert.named_parameters():
        assert torch.equal(loaded.model.bert.get_parameter(name), weight)


@pytest.mark.parametrize(
    ("model_type", "layer"),
    [("roberta", "classifier.out_proj"), ("t5", "classification_head.out_proj")],
)
def test_only_the_last_layer_of_a_deep_head_is_replaced(model_type, layer, tmp_path):
    source = save(tmp_path, model_type, names=MOODS)
    loaded = load(tmp_path, names=["cat", "dog", "fox"])
    changed = [
        name
        for name, weight in loaded.model.named_parameters()
        if not torch.equal(weight, source.get_parameter(name))
    ]
    assert changed == [f"{layer}.weight", f"{layer}.bias"]
    assert len(loaded.head) == 4


@pytest.mark.parametrize(
    ("stored", "names"),
    [
        (["LABEL_0"], ["0", "1"]),
        (["LABEL_0"], ["False", "True"]),
        (["LABEL_0"], ["not_relevant", "relevant"]),
        (["toxic"], ["clean", "toxic"]),
    ],
)
def test_one_logit_is_kept_for_two_classes(stored, names, tmp_path):
    source = save(tmp_path, names=stored)
    loaded = load(tmp_path, names=names)
    assert origins(loaded.model.classifier, source.classifier) == [0]
    config = json.loads((tmp_path / "config.json").read_text()) | loaded.record.config_changes
    assert source_head.class_names(config) == names


@pytest.mark.parametrize(
    ("stored", "task", "names"),
    [
        ({"task": "token-classification", "names": MOODS}, "classification", MOODS),
        ({"names": MOODS}, "token-classification", MOODS),
        ({"task": "token-classification", "num_labels": 1}, "regression", None),
        ({"task": "regression", "problem_type": "regression"}, "classification", ["0", "1"]),
        ({"names": MOODS}, "regression", None),
    ],
)
def test_the_head_of_another_task_is_replaced_even_if_it_fits(stored, task, names, tmp_path):
    source = save(tmp_path, **stored)
    loaded = load(tmp_path, task, names)
    assert set(origins(loaded.model.classifier, source.classifier)) == {None}
    assert not loaded.model.classifier.bias.any()
    assert {"classifier.weight", "classifier.bias"} <= set(loaded.record.fresh)
    assert "new one" in loaded.record.warnings[0]


@pytest.mark.parametrize("model_type", ["bert", "t5"])
def test_a_classifier_learns_to_answer_questions(model_type, tmp_path):
    save(tmp_path, model_type, names=MOODS)
    loaded = load(tmp_path, "question-answering")
    assert loaded.model.qa_outputs.out_features == 2
    assert loaded.record.fresh == ["qa_outputs.bias", "qa_outputs.weight"]


def test_a_language_model_lacks_a_pooler_and_a_classifier(tmp_path):
    save(tmp_path, task="masked-lm")
    record = load(tmp_path, names=MOODS).record
    assert {name.rpartition(".")[0] for name in record.fresh} == {"bert.pooler.dense", "classifier"}
    assert record.notes == ["it has no head for classification, so a new one is drawn"]
    assert not record.warnings


def test_a_language_models_new_head_is_warned_of_and_keeps_its_tie(tmp_path):
    source = save(tmp_path)
    loaded = load(tmp_path, "masked-lm")
    assert "no head for masked-lm" in loaded.record.warnings[0]
    assert all(name.startswith("cls.") for name in loaded.record.fresh)
    table = source.bert.embeddings.word_embeddings.weight
    assert torch.equal(loaded.model.cls.predictions.decoder.weight, table)


@pytest.mark.parametrize(
    ("model_type", "task", "part"),
    [
        ("bert", "classification", "layer.1.output.LayerNorm.bias"),
        ("bert", "classification", "pooler"),
        ("bert", "masked-lm", "word_embeddings"),
        ("roberta", "classification", "classifier.dense"),
        ("llama", "causal-lm", "lm_head"),
        ("t5", "seq2seq", "decoder.final_layer_norm"),
    ],
)
def test_weights_that_the_files_lack_are_an_error(model_type, task, part, tmp_path):
    save(tmp_path, model_type, task, MOODS)
    remove(tmp_path, part)
    with pytest.raises(InputError, match=f"its files lack .*{part}"):
        load(tmp_path, task, MOODS)


def test_weights_under_other_names_are_named(tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda old: {n.replace("up_proj", "w3"): w for n, w in old.items()})
    with pytest.raises(InputError, match=r"lack \S+up_proj.weight and 1 more, and hold \S+w3"):
        load(tmp_path, "causal-lm")


def test_layers_that_the_configuration_leaves_out_are_warned_of(tmp_path):
    LLAMA.build().save_pretrained(tmp_path)
    replace(LLAMA, config=LLAMA.config | {"num_hidden_layers": 1}).build().config.save_pretrained(
        tmp_path
    )
    (warning,) = load(tmp_path, "causal-lm").record.warnings
    assert "no place for model.layers.1." in warning


def test_an_encoder_is_no_causal_language_model(tmp_path):
    save(tmp_path, task="masked-lm")
    with pytest.raises(InputError, match="sees the tokens that causal-lm asks it to predict"):
        load(tmp_path, "causal-lm")
    save(tmp_path, task="masked-lm", is_decoder=True)
    assert not load(tmp_path, "causal-lm").record.fresh


@pytest.mark.parametrize("task", ["classification", "token-classification", "masked-lm"])
def test_a_plan_without_weights_says_the_same_of_the_head(task, tmp_path):
    save(tmp_path, task=task, names=MOODS)
    names, job = ["glad", "sad"], job_of(tmp_path)
    head = heads.choose(job, Manifest(tmp_path, {}, names, {}))
    said, true = (
        pytorch_shapes.expected_record(job, TASKS["classification"].auto_class, head),
        load(tmp_path, names=names).record,
    )
    assert said.notes + said.warnings
    assert (said.notes, said.warnings) == (true.notes, true.warnings)


def test_only_the_files_that_transformers_reads_identify_the_weights(tmp_path):
    model, job = LLAMA.build(), job_of(tmp_path, "causal-lm")
    model.config.save_pretrained(tmp_path)
    save_file({"stray": torch.ones(1)}, tmp_path / "model-before.safetensors")
    torch.save({}, tmp_path / "pytorch_model.bin")
    before = hub.fetch_weights(job)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert hub.fetch_weights(job) != before

    model.save_pretrained(tmp_path, max_shard_size="20KB")
    shards = sorted(tmp_path.glob("model-0*.safetensors"))
    assert len(shards) > 1
    assert hub.weight_files(tmp_path) == shards
    (tmp_path / "model.safetensors.index.json").write_text("{")
    with pytest.raises(InputError, match=r"index\.json: is damaged"):
        hub.fetch_weights(job)


def test_backups_and_scripts_are_no_part_of_the_tokenizer(tmp_path):
    for name in ("tokenizer.json", "tokenizer.json.bak", "tokenizer_train.py", "vocab_rows.csv"):
        (tmp_path / name).touch()
    assert tokenizer_files(tmp_path) == [tmp_path / "tokenizer.json"]


def test_an_adapter_among_the_weights_is_refused_but_for_a_stored_run(tmp_path):
    model = LLAMA.build()
    model.save_pretrained(tmp_path)
    names = list(model.state_dict())
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="both weights and a PEFT adapter"):
        load(tmp_path, "causal-lm")
    job = job_of(tmp_path, "causal-lm")
    earlier = pytorch_first_release.load(job, "AutoModelForCausalLM", heads.Head(), tmp_path)
    assert list(earlier.model.state_dict()) == names
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match="is a PEFT adapter; give its base model"):
        load(tmp_path, "causal-lm")


@pytest.mark.parametrize(
    ("model_type", "config", "cause"),
    [
        ("jetmoe", {}, "shapes that depend on the data"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "it is quantised"),
    ],
)
def test_a_structure_that_cannot_train_is_refused_before_its_weights_are_read(
    model_type, config, cause, tmp_path
):
    described = transformers.AutoConfig.for_model(model_type, num_hidden_layers=2).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(described | config))
    with pytest.raises(InputError, match=f'cannot train "{tmp_path}": .*{cause}'):
        load(tmp_path, "causal-lm")
