"""What an export writes of a Hugging Face model, for made-up trained weights."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import starting
from families import Family
from nebula.errors import InputError
from nebula.export import (
    adapter,
    descriptions,
    huggingface,
    safetensors_writer,
    text_settings,
    writing,
)
from nebula.export.rounding import round_fairly
from nebula.export.trained_weights import TrainedWeights
from nebula.models import peft_loading, source_form
from nebula.models.start_record import StartRecord
from nebula.tasks import TASKS
from text_tasks import FAMILY_OF_TASK, make_job, random_records, write_records

pytestmark = pytest.mark.filterwarnings("ignore")  # PEFT's, about ties, and the exporter's

RANK = 2


def with_lora(job):
    lora = {"rank": RANK, "alpha": 6, "dropout": 0}
    return starting.untrained(replace(job, model=replace(job.model, lora=lora)))


@pytest.fixture(scope="module")
def untrained(tmp_path_factory, description):
    """Gives a task's model before training. Its source is in half-precision shards, names code
    of its own, and has no head."""

    @functools.cache
    def for_task(task):
        folder = tmp_path_factory.mktemp(task)
        source = shutil.copytree(description(FAMILY_OF_TASK[task]), folder / "source")
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(source)
        config.auto_map = {"AutoModel": "modeling_own.OwnModel"}
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(source, max_shard_size="5KB")
        rows = write_records(folder / "rows.jsonl", random_records(task, 9, 0))
        return with_lora(make_job(source, task, rows))

    return for_task


def with_weights(model, tensors):
    described = map(descriptions.from_name, tensors)
    return replace(model, weights=TrainedWeights(model.job, tensors, described))


def trained_at_random(model, seed):
    """Some matrices get factors, some weights train in full, and the others are frozen."""
    random = np.random.default_rng(seed)
    fresh, tensors = StartRecord.load(model.graph.parent).fresh, {}
    is_conv = model.job.model.task == "causal-lm"

    def noise(*shape):
        return random.normal(0, 0.1, shape).astype(np.float32)

    for name in model.start.extents:
        weight = model.start.read(name)
        is_linear = weight.ndim == 2 and not any(s in name for s in ("embeddings", "wte", "wpe"))
        if is_linear and name not in fresh and random.random() < 0.7:
            shapes = (RANK, weight.shape[1]), (weight.shape[0], RANK)
            ends = ("lora_B_T", "lora_A_T") if is_conv else ("lora_A", "lora_B")
            tensors |= {f"{name}.{e}": noise(*shape) for e, shape in zip(ends, shapes, strict=True)}
        elif random.random() < 0.5:
            tensors[name] = weight + noise(*weight.shape)
    return with_weights(model, tensors)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("task", ["masked-lm", "classification", "causal-lm"])
def test_the_adapter_equals_the_merged_model(untrained, tmp_path, task, seed):
    model, auto_class = trained_at_random(untrained(task), seed), TASKS[task].auto_class
    huggingface.write(model, tmp_path)
    assert adapter.write(model, tmp_path / "adapter")

    assert "auto_map" not in json.loads((tmp_path / "config.json").read_text())
    merged = getattr(transformers, auto_class).from_pretrained(tmp_path)
    assert merged.dtype == torch.float32
    adapted = peft_loading.load(tmp_path / "adapter", auto_class, huggingface.head_settings(model))
    ids = torch.arange(5, 17).reshape(2, 6)
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)
    config = peft.PeftConfig.from_pretrained(tmp_path / "adapter")
    named = config.task_type or config.auto_mapping["base_model_class"]
    kinds = {"masked-lm": "BertForMaskedLM", "classification": "SEQ_CLS", "causal-lm": "CAUSAL_LM"}
    assert named == kinds[task]


def test_shards_in_the_sources_type_load_and_repeat(untrained, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "MOST_SHARD_BYTES", 8000)
    model = trained_at_random(untrained("causal-lm"), 0)
    for name, dtype in (("wide", "F32"), ("narrow", "BF16"), ("again", "BF16")):
        (tmp_path / name).mkdir()
        huggingface.write(model, tmp_path / name, dtype)
    shards = sorted(tmp_path.glob("narrow/model-*.safetensors"))
    assert len(shards) > 2
    assert all(it.read_bytes() == (tmp_path / "again" / it.name).read_bytes() for it in shards)

    load = transformers.AutoModelForCausalLM.from_pretrained
    wide, narrow = load(tmp_path / "wide"), load(tmp_path / "narrow")
    assert huggingface.source_type(model) == "BF16"
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(narrow.float().state_dict(), wide.state_dict(), rtol=2**-7, atol=0)


@pytest.mark.parametrize(("dtype", "step"), [("BF16", 2**-7), ("F16", 2**-10)])
def test_a_change_below_half_a_step_survives_rounding_on_average(dtype, step):
    for sign in (1, -1):
        exact = np.full(100_000, sign * 1.5, np.float32)
        np.testing.assert_equal(round_fairly(exact, dtype, "w").astype("f"), exact)
        moved = round_fairly(exact + np.float32(step / 10), dtype, "w").astype("d") - exact
        assert set(moved) == {0, step}
        assert moved.mean() == pytest.approx(step / 10, rel=0.03)
    odd = np.float32([-np.inf, np.inf, 0])
    np.testing.assert_equal(round_fairly(odd, dtype, "w").astype("f"), odd)


@pytest.mark.parametrize("adapted", [["first"], ["first", "last"]])
def test_each_of_several_models_has_its_own_adapter(untrained, tmp_path, adapted):
    models = []
    for seed, name in enumerate(["first", "last"]):
        model = untrained("masked-lm")
        lora = model.job.model.lora if name in adapted else None
        job = replace(model.job, model=replace(model.job.model, name=name, lora=lora))
        model = replace(model, job=job)
        models.append(trained_at_random(model, seed) if lora else model)
    adapters = writing.write_models(job, models, tmp_path)

    folders = [{"first": "first", "last": ""}[name] for name in adapted]
    assert {tmp_path / it for it in adapters} == {tmp_path / "adapter" / it for it in folders}
    assert peft_loading.is_adapter(tmp_path / "adapter") == ("last" in adapted)
    ids = torch.arange(5, 17).reshape(2, 6)
    for folder in folders:
        merged = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model" / folder)
        head = huggingface.head_settings(model)
        loaded = peft_loading.load(tmp_path / "adapter" / folder, "AutoModelForMaskedLM", head)
        torch.testing.assert_close(loaded(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_with_a_frozen_head_whose_classes_have_moved(description, tmp_path, capsys):
    source = shutil.copytree(description("bert"), tmp_path / "source")
    sizes = {"vocab_size": 200, "hidden_dim": 8, "num_hidden_layers": 1}
    names = {"id2label": dict(enumerate(["no", "maybe", "yes"]))}
    Family("distilbert", "classification", sizes | names).build().half().save_pretrained(source)
    rows = write_records(tmp_path / "rows.jsonl", random_records("classification", 9, 0))
    model = with_lora(make_job(source, "classification", rows, label_names=["yes", "no", "maybe"]))
    weight = "distilbert.transformer.layer.0.ffn.lin1.weight"
    factors = {f"{weight}.lora_A": np.eye(RANK, 32, dtype="f")}
    factors[f"{weight}.lora_B"] = np.eye(8, RANK, dtype="f")
    model = with_weights(model, factors)
    huggingface.write(model, tmp_path)
    assert adapter.write(model, tmp_path / "adapter")
    assert 'its base model calls them "no", "maybe", "yes"' in capsys.readouterr().err

    kind = transformers.AutoModelForSequenceClassification
    merged = kind.from_pretrained(tmp_path)
    base = kind.from_pretrained(
        source,
        config=transformers.AutoConfig.from_pretrained(tmp_path),
        ignore_mismatched_sizes=True,
    )
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert adapted.config.id2label == {0: "yes", 1: "no", 2: "maybe"}
    ids = torch.arange(5, 17).reshape(2, 6)
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


def test_the_marks_that_end_replies_join_the_end_tokens(untrained, tmp_path):
    text_settings.write(replace(untrained("causal-lm"), facts={"stop_ids": [0, 7]}), tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == [0, 7]


def test_a_translation_model_keeps_its_languages(untrained, tmp_path):
    facts = {"forced_bos_id": 9, "source_language": "deu_Latn", "target_language": "fra_Latn"}
    text_settings.write(replace(untrained("causal-lm"), facts=facts), tmp_path)
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert (generation.forced_bos_token_id, generation.eos_token_id) == (9, 0)
    tokenizer = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (tokenizer["src_lang"], tokenizer["tgt_lang"]) == ("deu_Latn", "fra_Latn")


def test_damaged_generation_settings_are_named(tmp_path):
    model = Family("bloom", "causal-lm").build()
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"top_k": 5,}')
    with pytest.raises(InputError, match=r"generation_config\.json: cannot be read"):
        source_form.save(model, tmp_path, tmp_path)


def test_weights_that_transformers_joins_to_load_them_are_split_again(tmp_path):
    sizes = {"intermediate_size": 8, "num_key_value_heads": 2, "num_local_experts": 2}
    model = Family("mixtral", "causal-lm", sizes).build()
    model.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    stored = {name: values.copy() for name, values in load_file(file).items()}
    source_form.save(model, tmp_path, tmp_path)
    assert source_form.SourceForm.load(tmp_path).file_names is None

    save_file({name: weight.numpy() for name, weight in model.state_dict().items()}, file)
    huggingface.restore_layout(tmp_path)
    np.testing.assert_equal(load_file(file), stored)
