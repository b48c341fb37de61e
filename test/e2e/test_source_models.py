"""The model that trains is the one that the source and the data mean together."""

import io
import json
import os
import subprocess
from contextlib import redirect_stderr

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pytorch_reference as pytorch
import text_tasks
from families import BERT, LLAMA, Family
from harness import checkpoint, nebula, read_lines, tool, topology, write_job
from nebula import job as jobs
from nebula.cli import main
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.models import pytorch_loading
from nebula.models.starting_model import StartingModel
from nebula.tasks import TASKS
from nebula.tasks.trained import evaluate, load_trained

STEPS = 3
SIZES = {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_attention_heads": 4}
SIZES |= {"decoder_layers": 1, "max_position_embeddings": 32}
T5 = {"d_kv": 8, "d_ff": 48, "decoder_start_token_id": 0, "num_decoder_layers": 1}


def job_of(folder, task, rows, **model):
    return write_job(
        folder / "job.toml",
        model={"source": "model", "task": task, **model},
        data={"train": rows, "eval": rows, "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS},
        **topology(1),
    )


def train(job):
    """In this process, which has imported PyTorch already. Returns what the command says."""
    with redirect_stderr(io.StringIO()) as said:
        assert main(["train", str(job), "--out", str(job.parent / "out")]) == 0, said.getvalue()
    return said.getvalue()


def test_a_reranker_keeps_its_logit_and_trains_by_binary_cross_entropy(tmp_path):
    source = text_tasks.write_description("bert", tmp_path / "model")
    text_tasks.write_model(source, TASKS["classification"], num_labels=1)
    records = text_tasks.random_records("classification", 20, seed=0)
    records = [record | {"label": int(record["label"] == "yes")} for record in records]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    job, out = job_of(tmp_path, "classification", "rows.jsonl"), tmp_path / "out"
    assert Inputs(jobs.load(job)).model.graph.is_file()
    assert "its head with one logit is kept" in train(job)  # although the export was cached

    def loaded(folder, **settings):
        kind = transformers.AutoModelForSequenceClassification
        return kind.from_pretrained(folder, attn_implementation="eager", **settings)

    pairs = [[record[key] for record in records] for key in ("premise", "hypothesis")]
    rows = dict(transformers.AutoTokenizer.from_pretrained(source)(*pairs, padding=True))
    rows = {name: torch.tensor(values) for name, values in rows.items()}
    rows["labels"] = torch.tensor([[float(record["label"])] for record in records])
    start = loaded(source, problem_type="multi_label_classification")
    pytorch.assert_same_steps(out, pytorch.train(start, rows, STEPS))

    trained = loaded(out / "model")(**rows)
    assert trained.logits.shape == (20, 1)
    _, reported = read_lines(out / "eval.jsonl")
    assert reported["loss"] == pytest.approx(trained.loss.item(), rel=1e-4)
    assert reported["accuracy"] == pytest.approx(
        ((trained.logits > 0) == rows["labels"]).sum() / 20
    )

    assert evaluate(jobs.load(job), out)["loss"] == pytest.approx(reported["loss"], rel=1e-4)
    assert load_trained(jobs.load(job), out)[1].classes.names == ["0", "1"]


def test_a_kept_head_trains_under_lora(tmp_path):
    BERT.save(tmp_path)
    train(job_of(tmp_path, "classification", "rows.safetensors", lora={"rank": 2}))
    whole = {name for name in checkpoint(tmp_path / "out", STEPS, "weights") if "lora" not in name}
    assert whole == {"classifier.weight", "classifier.bias"}


def test_layer_drop_is_turned_off_for_training_only(tmp_path):
    rates = {"encoder_layerdrop": 0.9, "decoder_layerdrop": 0.9}
    family = Family("m2m_100", "seq2seq", SIZES | rates)
    family.save(tmp_path)
    assert "LayerDrop is turned off" in train(job_of(tmp_path, family.task, "rows.safetensors"))
    pytorch.assert_same_steps(tmp_path / "out", pytorch.train(family.build(), family.rows(), STEPS))
    config = json.loads((tmp_path / "out/model/config.json").read_text())
    assert rates.items() <= config.items()


@pytest.mark.parametrize(
    "family",
    [
        Family("bart", "classification", SIZES),
        pytest.param(Family("mbart", "regression", SIZES), marks=pytest.mark.soak),
        pytest.param(Family("t5", "classification", T5), marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_an_encoder_decoder_classifies_at_its_last_end_token(family, tmp_path):
    family.save(tmp_path)
    rows = family.rows()
    lengths = rows["lengths.sequence"]
    rows["input_ids"][0, 3] = 5
    rows["input_ids"][:, 0] = rows["input_ids"][torch.arange(len(lengths)), lengths - 1] = 2
    save_file(rows, tmp_path / "rows.safetensors")
    train(job_of(tmp_path, family.task, "rows.safetensors"))
    reference = pytorch.train(family.build(), rows, STEPS)
    pytorch.assert_same_steps(tmp_path / "out", reference)
    pytorch.assert_same_gradients(
        pytorch.first_gradients(tmp_path / "out"), reference.first_gradients
    )


def test_a_run_of_the_first_release_carries_on_with_its_own_frozen_draws(tmp_path):
    BERT.save(tmp_path)
    Family("bert", "masked-lm", BERT.config).build().save_pretrained(tmp_path / "model")
    job = jobs.load(job_of(tmp_path, "classification", "rows.safetensors", freeze=["pooler"]))
    Inputs(job).first_release().compile(f"--out={tmp_path}/old")
    subprocess.run([tool("neb-run"), tmp_path / "old/home", f"--out={tmp_path}/run"], check=True)
    Inputs(job).compile(f"--out={tmp_path}/carried", f"--from={tmp_path}/run")
    Inputs(job).compile(f"--out={tmp_path}/new")
    old, carried, new = (
        load_file(tmp_path / name / "home/weights.safetensors")["bert.pooler.dense.weight"]
        for name in ("old", "carried", "new")
    )
    assert torch.equal(carried, old)
    assert not torch.equal(new, old)


@pytest.mark.soak
def test_another_processor_arrives_at_the_same_plan(tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "head_dim": 128}
    Family("qwen3", "causal-lm", LLAMA.config | rope).save(tmp_path)
    job = job_of(tmp_path, "causal-lm", "rows.safetensors", init="random")
    hashes = set()
    for capability in ("default", "avx2"):
        cache, out = tmp_path / f"cache-{capability}", tmp_path / capability
        variables = {"ATEN_CPU_CAPABILITY": capability, "NEBULA_CACHE_DIR": str(cache)}
        nebula("compile", job, "--out", out, env=os.environ | variables)
        hashes.add(json.loads((out / "plan.json").read_text())["plan_hash"])
    assert len(hashes) == 1


def test_a_recipe_takes_over_its_layers_from_a_pickled_source_whole_or_not_at_all(tmp_path):
    source = text_tasks.write_description("bert", tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 8}
    model = transformers.ElectraForPreTraining(transformers.ElectraConfig(vocab_size=200, **sizes))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    model.config.save_pretrained(source)
    weights, last = model.state_dict(), "discriminator_predictions.dense_prediction.weight"
    torch.save(weights, source / "pytorch_model.bin")
    job = jobs.Job(
        source, jobs.Model(str(source), "electra-discriminator"), jobs.Data(), jobs.Train()
    )
    start = StartingModel(job, None)
    assert torch.equal(torch.from_numpy(start.weights.read(last)), weights.pop(last))
    assert not start.record.fresh

    torch.save(weights, source / "pytorch_model.bin")
    with pytest.raises(InputError, match=f"but no {last}"):
        StartingModel(job, None)


def test_a_source_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    family = Family("bert", "classification", BERT.config | {"num_hidden_layers": 1})
    family.save(tmp_path)
    job = jobs.load(job_of(tmp_path, family.task, "rows.safetensors"))
    file = tmp_path / "model/model.safetensors"

    def save_another(*_):
        save_file({name: -weight for name, weight in load_file(file).items()}, file)

    monkeypatch.setattr(pytorch_loading, "save", save_another)
    with pytest.raises(InputError, match="changed while it was read"):
        Inputs(job).plan()


def test_the_compilers_refusal_names_the_jobs_model(tmp_path, monkeypatch):
    monkeypatch.setitem(transformers.activations.ACT2FN, "gelu", Arcsine)
    Family("bert", "classification", BERT.config | {"num_hidden_layers": 1}).save(tmp_path)
    with pytest.raises(InputError, match=f'^model "{tmp_path}/model": .*not supported'):
        Inputs(jobs.load(job_of(tmp_path, "classification", "rows.safetensors"))).plan()


class Arcsine(torch.nn.Module):
    def forward(self, x):
        return x.tanh().asin()
