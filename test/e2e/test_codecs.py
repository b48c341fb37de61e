"""Codecs in whole runs: they change by phase, record their error, and leave padding at home."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import save_file

import families
import pytorch_reference as pytorch
from harness import losses, nebula, read_lines, settings, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs


def test_phases_change_the_codec_and_its_recorded_error(mlp_job, tmp_path):
    phases = "[{ from_step = 3, forward = 'int8' }, { from_step = 5, forward = 'int4' }]"
    runs = []
    for micro_batches in (1, 4):
        out = tmp_path / f"out{micro_batches}"
        changes = {"link.0.phases": phases, "train.steps": 6, "train.micro_batches": micro_batches}
        changes["partition.cuts"] = "[layer1,layer3]"
        nebula("train", mlp_job, *settings(changes), "--out", out)
        runs.append(losses(out))

    steps = read_lines(out / "clouds/home/metrics.jsonl")
    errors = [step["codec_error.forward.home.rented"] for step in steps]
    assert errors[:2] == [0, 0]
    assert all(0.002 < error < 0.008 for error in errors[2:4])
    assert all(0.04 < error < 0.12 for error in errors[4:])
    # Rounding draws by row, however the batch is cut.
    np.testing.assert_allclose(*runs, rtol=1e-4)


def train_llama(folder, rows, **train):
    folder.mkdir()
    families.LLAMA.save(folder)
    save_file(rows, folder / "rows.safetensors")
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": "causal-lm"},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "share_with": ["rented"]},
        train={"steps": 3, "batch_size": 6, "micro_batches": 2, "shuffle": False} | train,
        partition={"clouds": ["home", "rented"], "cuts": ["layers.1"]},
        **topology(2, forward="int4", backward="int4"),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", folder / "out")
    return job


def test_a_token_learns_nothing_of_later_ones_and_evaluation_keeps_its_score(tmp_path):
    """The third step's rows have labels only in their first halves, and differ in their second."""
    rows = {name: tensor for name, tensor in families.LLAMA.rows().items() if "." not in name}
    rows["attention_mask"][12:18] = 1
    rows["labels"][12:18, 12:] = -100
    job = train_llama(tmp_path / "first", rows)
    rows["input_ids"][12:18, 12:] = 7
    train_llama(tmp_path / "second", rows)
    assert losses(tmp_path / "first/out") == losses(tmp_path / "second/out")

    exact = json.loads(nebula("eval", job, tmp_path / "first/out", "--json").stdout)["loss"]
    reported = read_lines(tmp_path / "first/out/eval.jsonl")[-1]["loss"]
    assert reported == pytest.approx(exact, rel=3e-4)
    plan = json.loads(nebula("plan", job, "--json").stdout)
    evaluated = [it for it in plan["clouds"][1]["receives"] if it["phase"] == "evaluation"]
    assert "I8" in {it["type"].partition("[")[0] for it in evaluated}
    assert plan["predicted_seconds"] == pytest.approx(
        3 * plan["predicted_seconds_per_step"] + 2 * plan["predicted_seconds_per_evaluation"]
    )


def train_as_pytorch(family, rows, cut, tmp_path):
    family.save(tmp_path)
    save_file(rows, tmp_path / "rows.safetensors")
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "share_with": ["rented"]},
        train=pytorch.TRAIN | {"steps": 2, "micro_batches": 1},
        partition={"clouds": ["home", "rented"], "cuts": [cut]},
        **topology(2),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", tmp_path / "out")

    pytorch.assert_same_steps(tmp_path / "out", pytorch.train(family.build(), rows, 2))


@pytest.mark.parametrize(
    ("family", "cut"),
    [
        (families.BERT, "layer.1"),
        pytest.param(families.LLAMA, "layers.1", marks=pytest.mark.soak),
        pytest.param(families.SUPPORTED[0], "layer.1", marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_padding_does_not_cross(family, cut, tmp_path):
    # Without lengths, every row is padded to the longest of all.
    rows = {name: tensor for name, tensor in family.rows().items() if "lengths." not in name}
    train_as_pytorch(family, rows, cut, tmp_path)

    mask = rows["attention_mask"][pytorch.BATCH_SIZE : 2 * pytorch.BATCH_SIZE]
    token_bytes = 2 * 4 * family.build().config.hidden_size
    sent = read_lines(tmp_path / "out/metrics.jsonl")[1]["wire_bytes"]
    assert sent < token_bytes * (mask.sum() + (mask == 0).sum() / 3)


def test_padding_with_labels_crosses(tmp_path):
    family = replace(families.BERT, task="token-classification")
    rows = {name: tensor for name, tensor in family.rows().items() if "lengths." not in name}
    rows["labels"][::2] = rows["input_ids"][::2] % families.CLASSES
    train_as_pytorch(family, rows, "layer.1", tmp_path)


def test_auto_is_milder_for_a_model_that_starts_at_random(tmp_path):
    rows = {name: tensor for name, tensor in families.LLAMA.rows().items() if "." not in name}
    job = train_llama(tmp_path / "llama", rows)
    slow = {"link.0.forward": "auto", "link.0.backward": "auto", "link.0.bandwidth": "1kbit/s"}
    for init, codec in {"pretrained": "int4", "random": "int5"}.items():
        plan = nebula("plan", job, "--json", *settings(slow | {"model.init": init})).stdout
        assert json.loads(plan)["links"][0]["forward"] == codec
