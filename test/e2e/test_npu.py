"""Clouds with `device = "npu"`, through OpenVINO's CPU device, against all-CPU runs."""

import importlib.util
import json
import os
import re
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import families
import pytorch_reference as pytorch
from harness import losses, nebula, read_lines, settings, tool, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("openvino"), reason="OpenVINO is not installed"
)

(T5,) = (family for family in families.SUPPORTED if family.model_type == "t5")
# Rounding can flip a ReLU, and in so small a model one flip moves the gradients by over 1%. It does
# in PyTorch's fp16 too. This T5 has GELU.
(SMOOTH_T5,) = (family for family in families.MORE_RELATIVES if family.model_type == "t5")


def on_npu(*clouds, target="CPU"):
    values = {"device": "npu", "npu_target": target}
    return settings({f"cloud.{cloud}.{key}": values[key] for cloud in clouds for key in values})


def train(job, out, *options):
    nebula("train", job, "--out", out, *options)
    return out


def evaluation(out):
    return json.loads((out / "summary.json").read_text())["eval"]


def relative_error(actual, expected):
    """Of all gradients together."""
    errors = [np.linalg.norm(actual[name] - expected[name]) for name in expected]
    return np.linalg.norm(errors) / np.linalg.norm(list(map(np.linalg.norm, expected.values())))


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("family", "clouds", "target"),
    [
        (families.BERT, "rented", "CPU"),
        *(
            soak(family, "home rented", target)
            for target, t5 in (("CPU", T5), ("CPU-fp16", SMOOTH_T5))
            for family in (families.BERT, families.GPT2, families.LLAMA, t5)
        ),
    ],
    ids=str,
)
def test_training_with_dropout_matches_the_cpu(family, clouds, target, tmp_path):
    family.save(tmp_path)
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": 10, "micro_batches": 2, "dropout": True},
        **topology(2),
    )
    # Exporting here spares the commands from importing PyTorch.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    cpu = train(job, tmp_path / "cpu")
    npu = train(job, tmp_path / "npu", *on_npu(*clouds.split(), target=target))

    loss_tolerance, gradient_tolerance = (1e-4, 1e-4) if target == "CPU" else (2e-3, 1e-2)
    np.testing.assert_allclose(losses(npu), losses(cpu), rtol=loss_tolerance)
    np.testing.assert_allclose(evaluation(npu)["loss"], evaluation(cpu)["loss"], loss_tolerance)
    error = relative_error(pytorch.first_gradients(npu), pytorch.first_gradients(cpu))
    assert error < gradient_tolerance


def test_fp16_and_codecs_follow_the_cpu(mlp_job, tmp_path):
    codecs = settings({"link.0.forward": "fp16", "link.0.backward": "int8"})
    # Left alone, the planner may cut elsewhere for an NPU, and so compress other values.
    codecs += settings({"partition.cuts": '["layer1", "layer3"]'})
    cpu = train(mlp_job, tmp_path / "cpu", *codecs)
    npu = train(mlp_job, tmp_path / "npu", *codecs, *on_npu("home", "rented", target="CPU-fp16"))
    np.testing.assert_allclose(losses(npu), losses(cpu), atol=5e-3)


@pytest.mark.soak
def test_the_plan_lists_what_the_host_does(mlp_job):
    options = [*on_npu("rented", target="NPU"), "--set=link.0.forward=int8"]
    home, rented = json.loads(nebula("plan", mlp_job, "--json", *options).stdout)["clouds"]
    assert home["host_work"] == []
    assert {"master weights and optimizer", "codecs"} <= set(rented["host_work"])
    assert "master weights and optimizer" in nebula("plan", mlp_job, *options).stdout


def run_alone(bundles, out, status=0, **options):
    command = [tool("neb-run"), bundles / "local", "--out", out]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    return result


@pytest.fixture
def one_cloud_job(mlp_job):
    alone = re.sub(r"(?m)^trust = .*\n", "", mlp_job.read_text().partition("[[cloud]]")[0])
    mlp_job.write_text(alone + 'lr_schedule = "constant"\n[[cloud]]\nname = "local"\nthreads = 1\n')
    return mlp_job


@pytest.mark.parametrize(("split", "row", "steps"), [("train", 40, 2), ("eval", 3, 4)])
def test_a_saturated_activation_stops_the_run(one_cloud_job, tmp_path, split, row, steps):
    """The first layer's output saturates, and tanh would hide that from the loss."""
    file = tmp_path / f"{split}.safetensors"
    rows = load_file(file)
    rows["x"][row] = 65000
    save_file(rows, file)
    values = {"train.steps": 4, "train.shuffle": "false", "train.checkpoint_every": 1}
    values["train.eval_at_start"] = "false"
    options = [*settings(values), *on_npu("local", target="CPU-fp16")]
    bundles, out = tmp_path / "bundles", tmp_path / "run"
    nebula("compile", one_cloud_job, "--out", bundles, *options)
    assert "beyond 65504" in run_alone(bundles, out, status=1).stderr
    assert len(read_lines(out / "metrics.jsonl")) == steps
    assert not (out / f"checkpoints/step-{steps + 1}").exists()
    assert not read_lines(out / "eval.jsonl")


@pytest.mark.soak
def test_a_checkpoint_moves_to_the_npu_and_back(one_cloud_job, tmp_path):
    def leg(name, steps, *options):
        bundles = tmp_path / f"{name}-bundles"
        nebula("compile", one_cloud_job, f"--set=train.steps={steps}", "--out", bundles, *options)
        run_alone(bundles, tmp_path / name)
        return read_lines(tmp_path / name / "metrics.jsonl")

    straight = leg("straight", 30)
    moved = leg("first", 10)
    moved += leg("second", 20, "--from", tmp_path / "first", *on_npu("local"))
    moved += leg("third", 30, "--from", tmp_path / "second")
    assert [step["step"] for step in moved] == list(range(1, 31))
    for key in ("loss", "gradient_norm"):
        expected = [step[key] for step in straight]
        np.testing.assert_allclose([step[key] for step in moved], expected, rtol=1e-4)


@pytest.mark.soak
def test_nothing_stands_in_for_what_is_missing(one_cloud_job, tmp_path):
    bundles, out = tmp_path / "bundles", tmp_path / "run"
    nebula("compile", one_cloud_job, "--out", bundles, *on_npu("local", target="NPU.99"))
    assert 'no OpenVINO device "NPU.99"' in run_alone(bundles, out, status=2).stderr
    elsewhere = os.environ | {"NEBULA_OPENVINO": str(tmp_path)}
    assert "needs OpenVINO" in run_alone(bundles, out, status=2, env=elsewhere).stderr
    assert not read_lines(out / "metrics.jsonl")
    refused = nebula("plan", one_cloud_job, *on_npu("local", target="AUTO"), status=2)
    assert 'no npu_target "AUTO"' in refused.stderr


@pytest.mark.soak
def test_minilm_learns_sst2_as_on_the_cpu(data_dir, tmp_path):
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "sentence-transformers/all-MiniLM-L6-v2", "task": "classification"},
        data={
            "train": data_dir / "sst2/train.tsv",
            "eval": data_dir / "sst2/dev.tsv",
            "text": ["sentence"],
            "label": "label",
            "max_length": 64,
        },
        train={"steps": 150, "batch_size": 32, "learning_rate": 1e-4, "checkpoint_every": 150},
        **topology(2),
    )
    cpu = train(job, tmp_path / "cpu")
    npu = train(job, tmp_path / "npu", *on_npu("rented"))
    np.testing.assert_allclose(losses(npu), losses(cpu), atol=1e-3)
    assert evaluation(cpu)["accuracy"] > 0.8
    assert evaluation(npu)["accuracy"] == pytest.approx(evaluation(cpu)["accuracy"], abs=0.005)
