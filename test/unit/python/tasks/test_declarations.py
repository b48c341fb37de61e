"""The compiler and the package read the same declarations of the tasks."""

from pathlib import Path

import pytest

from harness import write_job
from nebula import job as jobs
from nebula.declarations import DECLARATIONS
from nebula.errors import InputError
from nebula.job import Data, Job, Model, Train
from nebula.tasks import PARTS, TASKS, preparation


def load(folder, task, *overrides):
    model, data = {"source": "some/model", "task": task}, {"train": "rows.jsonl"}
    return jobs.load(write_job(folder / "job.toml", model=model, data=data), overrides)


def test_the_compiler_knows_every_task_and_no_other(tmp_path):
    names = ", ".join(sorted(TASKS | PARTS))
    with pytest.raises(InputError, match=f"job.toml:3: model.task must be one of {names}, not"):
        load(tmp_path, "dancing")


def test_declarations_hold_only_what_the_compiler_understands():
    for task in DECLARATIONS.values():
        assert task.loss in (None, "cross_entropy", "mse") or task.loss.startswith("output:")
    for section in ("model", "data"):
        first = {}
        for task in DECLARATIONS.values():
            for name, form in getattr(task, section).items():
                assert form["type"] in ("integer", "number", "text", "flag", "any")
                limits = {"least", "above", "most", "may_be_empty"}
                assert form.keys() <= {"type", "default", "hint", *limits}
                shared = form | {"default": None}
                assert first.setdefault(name, shared) == shared


def test_a_tasks_key_is_the_jobs_or_the_default(tmp_path):
    width = "model.adapter_width"
    assert load(tmp_path, "abnet-decoder").task_key(width) == 2048
    assert load(tmp_path, "abnet-decoder", f"{width}=8").task_key(width) == 8
    assert load(tmp_path, "question-answering").task_key("data.stride") is None
    assert load(tmp_path, "question-answering", "data.stride=0").task_key("data.stride") == 0


@pytest.mark.parametrize(
    ("keys", "digest"), [({}, "45264e3cff71"), ({"stride": 3}, "10590206dfb6")]
)
def test_prepared_data_keeps_the_key_that_it_was_stored_under(keys, digest, tmp_path):
    (file := tmp_path / "rows.safetensors").write_text("rows")
    data = Data(train=[file], task_keys=keys)
    job = Job(Path("job.toml"), Model("some/model", "question-answering"), data, Train())
    assert preparation.sources_key(job).startswith(digest)
