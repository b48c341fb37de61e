"""Each task from text files to a scored model on two clouds, against PyTorch and transformers."""

import json

import pytest

import pytorch_training
import starting
from harness import losses, nebula, read_lines, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs
from nebula.tasks import TASKS, preparation, trained
from text_tasks import FAMILY_OF_TASK, random_records, write_description, write_model, write_records

TRAIN = {
    "steps": 4,
    "batch_size": 6,
    "micro_batches": 2,
    "learning_rate": 0.003,
    "dropout": False,
    "shuffle": False,
    "eval_every": 2,
}


def write_task(folder, name, **model):
    """Writes data, a job and a model that already has its head, so that no weight is drawn."""
    write_records(folder / "train.jsonl", random_records(name, 20, seed=0))
    write_records(folder / "eval.jsonl", random_records(name, 9, seed=1))
    source = write_description(FAMILY_OF_TASK[name], folder / "start")
    path = write_job(
        folder / "job.toml",
        model={"source": source, "task": name, **model},
        data={"train": "train.jsonl", "eval": "eval.jsonl", "max_length": 16},
        train=TRAIN,
        **topology(2),
    )
    job, task = jobs.load(path), TASKS[name]
    write_model(source, task, **task.model_config(preparation.prepare_cached(job)))
    assert Inputs(job).model.graph.exists()  # exported here, where PyTorch is already loaded
    return job


def train_and_rescore(job, out):
    nebula("train", job.path, "--out", out)
    reported = json.loads((out / "summary.json").read_text())["eval"]
    assert reported.pop("step") == TRAIN["steps"]
    assert reported == pytest.approx(trained.evaluate(job, out), rel=1e-4)
    return reported


@pytest.mark.parametrize("name", FAMILY_OF_TASK)
def test_a_task_trains_as_in_pytorch_and_reports_the_scores_of_its_model(tmp_path, name):
    job, out = write_task(tmp_path, name), tmp_path / "out"
    reported = train_and_rescore(job, out)
    assert losses(out) == pytest.approx(pytorch_training.train(job, tmp_path / "theirs"), rel=1e-4)

    evaluations = read_lines(out / "eval.jsonl")
    assert [evaluation.pop("step") for evaluation in evaluations] == [0, 2, 4]
    assert evaluations[0].keys() == reported.keys() - {"bleu", "chrf"}


def test_the_examples_are_valid_and_cover_every_task(request):
    paths = request.config.rootpath.glob("examples/*/job.toml")
    assert {jobs.load(path).model.task for path in paths} >= TASKS.keys()


def test_an_adapter_scores_as_the_merged_model(tmp_path):
    job, out = write_task(tmp_path, "classification", lora={"rank": 2}), tmp_path / "out"
    reported = train_and_rescore(job, out)
    assert trained.evaluate(job, out / "adapter") == pytest.approx(reported, rel=1e-4)


def test_an_onnx_source_trains_on_text_and_predicts_without_the_data(tmp_path):
    exported = write_task(tmp_path, "classification")
    starting.onnx_file(exported, tmp_path / "onnx")
    job = jobs.load(exported.path, ["model.source=onnx/model.onnx"])
    train_and_rescore(job, tmp_path / "out")
    (tmp_path / "train.jsonl").unlink()
    command = ["predict", *job.arguments(), tmp_path / "out", "--text", "a film", "--text", "good"]
    assert json.loads(nebula(*command).stdout)["label"] in ("yes", "no", "maybe")
