"""The examples of the newer tasks run as they stand, but for a tiny model and few steps."""

import shutil

import pytest

import text_jobs
from harness import losses
from nebula import job as jobs
from nebula.tasks import TASKS
from text_tasks import random_records, write_description, write_model


@pytest.mark.parametrize(
    ("name", "family"), [("preference", "gpt2"), ("embedding", "bert"), ("multi-label", "bert")]
)
def test_an_example_trains(request, tmp_path, name, family):
    folder = shutil.copytree(request.config.rootpath / "examples" / name, tmp_path / name)
    pairs = (f"{it['anchor']}\t{it['positive']}\n" for it in random_records("embedding", 16, 0))
    lines = ["es\ten\n", *pairs]
    (folder / "train.tsv").write_text("".join(lines))
    (folder / "dev.tsv").write_text("".join(lines[:6]))
    source = write_model(write_description(family, tmp_path / "model"), TASKS[name])
    changes = [f"model.source={source}", "data.max_length=64", "link.0.rtt=1ms", "train.steps=20"]
    job = jobs.load(folder / "job.toml", [*changes, "train.learning_rate=0.003"])
    text_jobs.train(job, tmp_path / "out")
    found = losses(tmp_path / "out")
    assert sum(found[-4:]) < sum(found[:4])
