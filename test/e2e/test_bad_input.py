"""A wrong job, model or data file ends with status 2, a place and a cause, before any training."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import mlp
from families import BERT
from harness import nebula, write_job


def assert_refused(job, *phrases, arguments=()):
    out = job.parent / "out"
    message = nebula("train", job, "--out", out, *arguments, status=2).stderr
    for phrase in phrases:
        assert phrase in message
    assert not out.exists()


@pytest.mark.parametrize(
    ("old", "new", "phrases"),
    [
        ("steps =", "stepz =", ["job.toml:9", "stepz", "steps"]),
        ("steps = 40", "steps = ", ["job.toml:9"]),
        ('"rented"]', '"rentd"]', ["job.toml:20", 'did you mean "rented"']),
        ('forward = "none"', 'forward = "int9"', ["job.toml:21", "int9"]),
        ("model.onnx", "absent.onnx", ["job.toml:2", "absent.onnx"]),
        ("train.safetensors", "absent.safetensors", ["job.toml:5", "absent.safetensors"]),
    ],
)
def test_job(mlp_job, old, new, phrases):
    mlp_job.write_text(mlp_job.read_text().replace(old, new))
    assert_refused(mlp_job, *phrases)


def test_absent_job(tmp_path):
    assert_refused(tmp_path / "absent.toml", "absent.toml")


def test_override(mlp_job):
    assert_refused(mlp_job, "train.steps", arguments=["--set", "train.steps=many"])


def test_truncated_model(mlp_job, tmp_path):
    model = tmp_path / "model.onnx"
    model.write_bytes(model.read_bytes()[:1000])
    assert_refused(mlp_job, "model.onnx")


def test_unsupported_operators_are_all_listed(mlp_job, tmp_path):
    model = mlp.build()
    first, second, _ = (node for node in model.graph.node if node.op_type == "Tanh")
    first.op_type, second.op_type = "Det", "LSTM"
    onnx.save(model, tmp_path / "model.onnx")
    assert_refused(mlp_job, "Det", "LSTM")


def test_external_data_outside_the_models_folder(mlp_job, tmp_path):
    model = mlp.build()
    weight = model.graph.initializer[0]
    (tmp_path / "outside").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "../outside")
    weight.ClearField("raw_data")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    assert_refused(mlp_job, "../outside", arguments=["--set=model.source=inner/model.onnx"])


@pytest.mark.parametrize(
    ("spoil", "phrases"),
    [
        (lambda rows: {**rows, "x": rows["x"] * float("nan")}, ['"x"', "NaN in row 0"]),
        (lambda rows: {"x": rows["x"]}, ["labels"]),
        (lambda rows: {"y": rows["x"], "labels": rows["labels"]}, ['"x"']),
        (lambda rows: rows | {"x": np.zeros((200, 5), np.float32)}, ["x", "5", "8"]),
        (lambda rows: rows | {"labels": rows["labels"][:7]}, ["train.safetensors", "7"]),
        (lambda rows: rows | {"labels": rows["labels"] + 5}, ["labels", "7"]),
    ],
    ids=["NaN", "no labels", "no input", "wrong width", "unequal rows", "label out of range"],
)
def test_tensors(mlp_job, tmp_path, spoil, phrases):
    file = tmp_path / "train.safetensors"
    save_file(spoil(load_file(file)), file)
    assert_refused(mlp_job, *phrases, arguments=["--set=data.eval="])


def test_truncated_data(mlp_job, tmp_path):
    file = tmp_path / "eval.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert_refused(mlp_job, "eval.safetensors")


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda model: (model / "config.json").unlink(), "config.json"),
        (lambda model: (model / "model.safetensors").unlink(), 'init = "random"'),
        (lambda model: (model / "model.safetensors").write_text("junk"), "cannot load"),
        (lambda model: edit_config(model, intermediate_size=7), "does not fit config.json"),
    ],
    ids=["no config", "no weights", "damaged weights", "another shape"],
)
def test_huggingface_folder(tmp_path, spoil, phrase):
    BERT.save(tmp_path)
    spoil(tmp_path / "model")
    model = {"source": "model", "task": BERT.task}
    job = write_job(tmp_path / "job.toml", model=model, data={"train": "rows.safetensors"})
    assert_refused(job, "job.toml:2", phrase)


def edit_config(model, **changes):
    file = model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
