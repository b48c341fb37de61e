"""A masked language model trains on new masks in every step, and is evaluated on fixed ones."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import draws
import pytorch_training
from harness import checkpoint, losses, nebula, read_lines, settings, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs
from nebula.tasks import TASKS
from text_tasks import random_records, write_description, write_model, write_records

STEPS = 6


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Every step takes the same rows, and no dropout."""
    folder = tmp_path_factory.mktemp("masked")
    write_records(folder / "rows.jsonl", random_records("masked-lm", 12, seed=0))
    source = write_description("bert", folder / "start")
    write_model(source, TASKS["masked-lm"])
    train = {"steps": STEPS, "batch_size": 12, "micro_batches": 3, "seed": 5, "eval_every": 1}
    train |= {"dropout": False, "shuffle": False, "learning_rate": 1e-3, "lr_schedule": "constant"}
    data = {"train": "rows.jsonl", "eval": "rows.jsonl", "max_length": 48, "mask_probability": 0.3}
    model = {"source": source, "task": "masked-lm"}
    job = jobs.load(
        write_job(folder / "job.toml", model=model, data=data, train=train, **topology(2))
    )
    assert Inputs(job).model.graph.is_file()
    return job


@pytest.fixture(scope="module")
def out(job):
    nebula("train", job.path, "--out", job.path.parent / "out")
    return job.path.parent / "out"


def train_without_learning(job, out, values=None):
    nebula(
        "train", job.path, "--out", out, *settings({"train.learning_rate": 1e-30} | (values or {}))
    )
    return losses(out), [line["loss"] for line in read_lines(out / "eval.jsonl")[1:]]


def test_training_masks_change_and_evaluation_masks_do_not(job, tmp_path):
    trained, evaluated = train_without_learning(job, tmp_path)
    assert len(set(trained)) == STEPS
    assert evaluated == [evaluated[0]] * STEPS


def test_pytorch_takes_the_same_steps_on_those_masks(job, out, tmp_path):
    assert losses(out) == pytest.approx(pytorch_training.train(job, tmp_path), rel=1e-4)


def test_the_masks_are_distributed_as_those_of_transformers_collator(job):
    data = Inputs(job).data
    ids, labels, maskable = (
        np.tile(data.tensor("train", name).astype(int), (400, 1))
        for name in ("input_ids", "labels", "maskable")
    )
    ids = np.where(labels < 0, ids, labels)
    ours = draws.masked(
        draws.row_keys(5, 1, len(ids)), ids, maskable, **data.preparation["masking"]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model.source)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    torch.manual_seed(0)
    theirs = [tensor.numpy() for tensor in collator.torch_mask_tokens(torch.tensor(ids))]

    def describe(shown, labels):
        chosen = labels >= 0
        assert (labels[chosen] == ids[chosen]).all() and (shown[~chosen] == ids[~chosen]).all()
        is_mask, stays = shown[chosen] == tokenizer.mask_token_id, shown[chosen] == ids[chosen]
        random = shown[chosen][~is_mask & ~stays] / len(tokenizer)
        shares = [chosen.sum() / maskable.sum(), is_mask.mean(), stays.mean(), random.mean()]
        return shares, chosen.reshape(400, -1).any(0)

    (our_shares, our_places), (their_shares, their_places) = describe(*ours), describe(*theirs)
    assert our_shares == pytest.approx(their_shares, abs=0.025)
    assert (our_places == their_places).all()


def test_the_ids_stay_at_home(out):
    plan = json.loads((out / "bundles/plan.json").read_text())
    (rented,) = (cloud for cloud in plan["clouds"] if cloud["name"] == "rented")
    revealed = {name for tensor in rented["receives"] for name in tensor["reveals"]}
    assert rented["receives"]
    assert not revealed & {"input_ids", "labels", "maskable"}


def test_a_resumed_run_ends_on_the_same_bits(job, out, tmp_path):
    nebula("train", job.path, "--out", tmp_path, "--set=train.steps=2")
    nebula("train", job.path, "--out", tmp_path)
    assert losses(tmp_path) == losses(out)
    np.testing.assert_equal(
        checkpoint(tmp_path, STEPS, "weights"), checkpoint(out, STEPS, "weights")
    )


@pytest.mark.parametrize(
    "values",
    [
        {"train.micro_batches": 1, "data.buckets": 1, "data.share_with": "rented"},
        pytest.param({"cloud.home.replicas": 2, "train.micro_batches": 4}, marks=pytest.mark.soak),
    ],
    ids=["shared", "replicas"],
)
def test_the_masks_do_not_depend_on_the_plan(job, out, values, tmp_path):
    nebula("train", job.path, "--out", tmp_path, *settings(values))
    assert losses(tmp_path) == pytest.approx(losses(out), rel=1e-4)


def test_data_that_gives_no_rule_trains_on_the_masks_that_it_holds(job, tmp_path):
    """As does what release 0.1 prepared."""
    folder = shutil.copytree(Inputs(job).data.folder, tmp_path / "data")
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["preparation"]["masking"]
    for split in manifest["splits"].values():
        del split["tensors"]["maskable"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    values = {"data.prepared": folder, "train.steps": 2}
    trained, evaluated = train_without_learning(job, tmp_path / "out", values)
    assert trained == pytest.approx(evaluated, rel=1e-5)
