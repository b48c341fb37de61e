"""Frozen weights in 16, 8 and 4 bits train as PEFT does on the same values, and export whole."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import families
import held_weights
import pytorch_reference as pytorch
from harness import losses, nebula, settings, tool, topology, write_job
from nebula import job as jobs
from nebula.cli import main
from nebula.inputs import Inputs
from peft_reference import LLAMA_LAYERS, with_lora

STEPS = 3
TIED = {"intermediate_size": 64, "tie_word_embeddings": True}
LLAMA = replace(families.LLAMA, config=families.LLAMA.config | TIED)
LAYERS = {"llama": LLAMA_LAYERS, "gpt2": ["*.c_attn.*", "*.c_proj.*"]}
ON_GPU = settings({"cloud.home.device": "cuda", "cloud.rented.device": "cuda"})


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def lora_of(family):
    return {"rank": 4, "alpha": 24, "targets": LAYERS[family.model_type]}


def write(folder, family, dtype, **model):
    family.save(folder)
    family.build().to(dtype).save_pretrained(folder / "model")
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": family.task, "lora": lora_of(family), **model},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS, "micro_batches": 2},
        **topology(2),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    return job


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def train(job, family, *options):
    """Checks the run against PEFT. Returns the bundles' weights, and the bits of packed ones."""
    out = job.parent / "out"
    # Here, where PyTorch is loaded for the export's scores.
    assert main(["train", str(job), f"--out={out}", *options]) == 0
    model, held = load(job.parent / "model"), held_weights.of_bundles(out)
    bits = held_weights.take_over(model, held)
    reference = with_lora(model, lora_of(family), held)
    pytorch.assert_same_steps(out, pytorch.train(reference, family.rows(), STEPS))
    return held, bits


@pytest.mark.parametrize(
    ("family", "dtype"), [(LLAMA, torch.bfloat16), soak(families.GPT2, torch.float16)], ids=str
)
def test_they_keep_their_type_and_lose_nothing(family, dtype, tmp_path):
    held, _ = train(write(tmp_path, family, dtype), family)
    assert {tensor.dtype for name, tensor in held.items() if "lora" not in name} == {dtype}
    merged = load(tmp_path / "out/model", dtype="auto")
    reported = json.loads((tmp_path / "out/summary.json").read_text())["eval"]["loss"]
    assert merged.dtype == dtype
    assert pytorch.loss_of(merged.float(), family.rows()).item() == pytest.approx(reported, 5e-3)


@pytest.mark.parametrize(
    ("family", "kind", "device"),
    [
        (LLAMA, "int4", []),
        (LLAMA, "int4", ON_GPU),
        soak(LLAMA, "int8", []),
        soak(families.GPT2, "int4", []),
        soak(families.GPT2, "int8", ON_GPU),
    ],
    ids=str,
)
def test_quantized(family, kind, device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tool("neb-run").parents[1] / "test/cuda-double"))
    _, bits = train(write(tmp_path, family, torch.bfloat16, quantize=kind), family, *device)
    matrices = [name for name, w in family.build().named_parameters() if w.dim() == 2]
    assert bits == {n: int(kind[3]) if re.search(r"\.\d\.", n) else 8 for n in matrices}

    # The merged model has the source's weights, and says what it scores with them.
    assert "written with the source's own" in " ".join(capsys.readouterr().err.split())
    out, rows = tmp_path / "out", family.rows()
    scores = json.loads((out / "model/nebula.json").read_text())["scores"]
    merged = pytorch.loss_of(load(out / "model"), rows).item()
    assert (scores["rows"], scores["loss"]) == (families.ROWS, pytest.approx(merged, rel=1e-5))
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model"), out / "adapter")
    assert pytorch.loss_of(adapted, rows).item() == pytest.approx(merged, rel=5e-3)


@pytest.mark.parametrize("kind", ["int4", soak("int8")])
def test_products_in_integers_stay_near_those_in_floats(kind, tmp_path):
    job = write(tmp_path, LLAMA, torch.bfloat16, quantize=kind)
    for precision in ("fp32", "int8"):
        choices = settings({"train.precision": precision, "data.eval": ""})
        nebula("train", job, "--out", tmp_path / precision, *choices)
    stages = (tmp_path / "int8/bundles/rented/stages.mlir").read_text()
    assert "neb.in_integers" in stages
    assert losses(tmp_path / "int8") != losses(tmp_path / "fp32")
    assert losses(tmp_path / "int8") == pytest.approx(losses(tmp_path / "fp32"), rel=1e-3)
    exact, found = (pytorch.first_gradients(tmp_path / name) for name in ("fp32", "int8"))
    for name, gradient in exact.items():
        assert np.linalg.norm(found[name] - gradient) <= 0.01 * np.linalg.norm(gradient), name
    said = nebula("plan", job, "--set=train.precision=int8", "--set=model.quantize=").stderr
    assert "the job has no model.quantize" in said


def test_a_tied_weight_stands_in_both_clouds_and_an_adapter_needs_no_base(tmp_path):
    job = write(tmp_path, LLAMA, torch.bfloat16)
    pinned = settings({"data.share_with": "[rented]", "partition.clouds": "[home,rented]"})
    train(job, LLAMA, *pinned)
    plan = json.loads((tmp_path / "out/bundles/plan.json").read_text())
    assert [segment["cloud"] for segment in plan["route"]] == ["home", "rented"]
    assert all("model.embed_tokens.weight" in it["frozen"]["names"] for it in plan["clouds"])

    (tmp_path / "model/model.safetensors").unlink()
    command = ["export", str(job), str(tmp_path / "out"), f"--out={tmp_path}/alone", *pinned]
    assert main(command) == 2
    assert main([*command, "--adapter-only"]) == 0
    assert [it.name for it in (tmp_path / "alone").iterdir()] == ["adapter"]
    alone, usual = (
        tmp_path / name / "adapter/adapter_model.safetensors" for name in ("alone", "out")
    )
    torch.testing.assert_close(load_file(alone), load_file(usual), rtol=0, atol=0)


def test_a_model_that_its_type_would_spoil_is_written_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("nebula.export.scoring._MOST_RISE", -0.01)
    train(write(tmp_path, LLAMA, torch.bfloat16), LLAMA)
    assert load(tmp_path / "out/model", dtype="auto").dtype == torch.float32


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Only a config.json, of a model with 730 million weights."""
    folder = tmp_path_factory.mktemp("large")
    LLAMA.save(folder)
    shutil.rmtree(folder / "model")
    sizes = {"hidden_size": 4096, "intermediate_size": 24576, "num_hidden_layers": 2}
    transformers.LlamaConfig(vocab_size=61, dtype="bfloat16", **sizes).save_pretrained(
        folder / "model"
    )
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": "causal-lm"},
        data={"train": "rows.safetensors", "buckets": 1},
        train={"steps": 1, "batch_size": 1},
        cloud=[{"name": "home"}],
    )
    assert Inputs(jobs.load(job)).shapes_only().model.graph.is_file()
    return job


LORA = "model.lora = { rank = 16, alpha = 32 }"


@pytest.mark.parametrize(
    ("memory", "cure"),
    [
        ("9GB", 'train.optimizer = "adamw8bit"'),
        ("2GB", LORA),
        ("1GB", LORA + ' and model.quantize = "int8"'),
        ("600MB", LORA + ' and model.quantize = "int4"'),
    ],
)
def test_a_model_that_does_not_fit_is_told_the_mildest_cure(memory, cure, large):
    limit = f"--set=cloud.home.memory={memory}"
    said = " ".join(nebula("plan", large, limit, status=2).stderr.split())
    assert f"it fits with {cure};" in said
    changes = [f"--set={setting.replace(' = ', '=', 1)}" for setting in cure.split(" and ")]
    plan = json.loads(nebula("plan", large, limit, *changes, "--json").stdout)
    (cloud,) = plan["clouds"]
    adapters = 4 * cloud["trained"]["values"] * ("lora" in cure)
    stored = (cloud["weights"]["stored_bytes"] - adapters) / 738e6
    np.testing.assert_allclose(stored, {"1GB": 34 / 32, "600MB": 18 / 32}.get(memory, 2), rtol=0.03)


def test_no_cure_is_named_if_none_fits(large):
    assert "it fits" not in nebula("plan", large, "--set=cloud.home.memory=200MB", status=2).stderr
