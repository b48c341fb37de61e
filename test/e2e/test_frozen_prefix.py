"""Frozen first layers are computed once for each row, which changes no bit."""

import json
import shutil
import subprocess
import tomllib
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch

import pytest

import families
import pytorch_reference as pytorch
from harness import checkpoint, losses, nebula, settings, tool, topology, write_job

WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 3}
LLAMA = replace(families.LLAMA, config=families.LLAMA.config | WIDE)
FROZEN = ["model.embed_tokens.*", "model.layers.0.*", "model.layers.1.*"]
CUTS = ["model.layers.2", "model.norm"]
STEPS = 6


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    LLAMA.save(folder := tmp_path_factory.mktemp("prefix"))
    return write_job(
        folder / "job.toml",
        model={"source": "model", "task": "causal-lm", "freeze": FROZEN},
        data={"train": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS, "micro_batches": 2, "lr_schedule": "constant"},
        **topology(1),
    )


def reuses(out):
    return "reusing the frozen layers' output" in (out / "logs/home.log").read_text()


def test_later_epochs_skip_them_and_a_resumed_run_ends_alike(job, tmp_path):
    out, again = tmp_path / "out", tmp_path / "again"
    epoch = families.ROWS // 4
    shuffled = settings({"train.shuffle": "true", "train.batch_size": 4, "train.steps": 3 * epoch})
    nebula("train", job, "--out", out, *shuffled)
    subprocess.check_call(
        [tool("neb-run"), out / "bundles/home", "--out", tmp_path / "r", "--profile"]
    )
    events = json.loads((tmp_path / "r/trace.json").read_text())["traceEvents"]
    counts = Counter(event["name"].split()[0] for event in events)
    # Two layers run in the first of three epochs, and one in all, on two micro-batches.
    assert counts["causal_attention"] == 2 * (2 * epoch + 3 * epoch)
    assert reuses(out)

    # This one computes rows in the last epoch, in other company and at other places.
    nebula("train", job, "--out", again, *shuffled, f"--set=train.steps={2 * epoch}")
    shutil.rmtree(again / "logs")
    nebula("train", job, "--out", again, *shuffled)
    assert not reuses(again)
    assert losses(again) == losses(out)
    ours, theirs = (checkpoint(it, 3 * epoch, "weights") for it in (out, again))
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}
    nebula("report", out, "--out", tmp_path / "report.html")


def test_against_pytorch_on_two_clouds(job, tmp_path):
    tables = topology(2) | {"partition": {"clouds": ["home", "rented", "home"], "cuts": CUTS}}
    two = write_job(job.with_name("two.toml"), **tomllib.loads(job.read_text()) | tables)
    nebula("train", two, "--out", tmp_path, "--set=train.lr_schedule=linear")
    assert reuses(tmp_path)
    model = LLAMA.build()
    for name, weight in model.named_parameters():
        weight.requires_grad = not any(fnmatch(name, pattern) for pattern in FROZEN)
    pytorch.assert_same_steps(tmp_path, pytorch.train(model, LLAMA.rows(), STEPS))


def test_dropout_in_them_is_drawn_anew(job, tmp_path):
    replace(LLAMA, config=LLAMA.config | {"attention_dropout": 0.1}).save(tmp_path)
    own = shutil.copy(job, tmp_path)
    nebula("compile", own, "--out", tmp_path / "out", "--set=train.dropout=true")
    assert '"frozen.0"' not in (tmp_path / "out/home/stages.mlir").read_text()
