"""Data sets by name, mixes of files, and how `nebula init` tells the tasks apart."""

import csv
import json
from collections import Counter

import pytest

from harness import nebula, write_job
from nebula import job as jobs
from nebula.errors import InputError
from nebula.tasks import preparation
from text_tasks import random_records, write_description, write_records


def prepare(folder, task="classification", **data):
    source = write_description("bert", folder / "model")
    path = write_job(folder / "job.toml", model={"source": source, "task": task}, data=data)
    return preparation.prepare_cached(jobs.load(path))


def test_a_data_set_gives_the_tensors_of_its_files_as_they_now_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (rows := tmp_path / "rows").mkdir()
    write_records(rows / "validation.jsonl", random_records("classification", 9, seed=1))
    for count in (30, 40):
        write_records(rows / "train.jsonl", random_records("classification", count, seed=0))
        files = prepare(tmp_path, train="rows/train.jsonl", eval="rows/validation.jsonl")
        prepare(tmp_path, train="rows/train.jsonl")
        job = ["prepare", tmp_path / "job.toml", "--set=data.dataset=rows", "--set=data.train="]
        nebula(*job, "--set=data.eval=validation", "--out", tmp_path / f"data-{count}")
        assert (
            json.loads((tmp_path / f"data-{count}/manifest.json").read_text())["splits"]
            == files.splits
        )
    with pytest.raises(InputError, match=r'job.toml:\d+: cannot load the data set .*"dev"'):
        prepare(tmp_path, dataset="rows", eval="dev")


def test_a_mix_repeats_the_smaller_part_but_no_held_out_row(tmp_path):
    for name, count in (("large", 90), ("small-1", 6), ("small-2", 14)):
        records = [{"text": f"{name} {index}", "label": name[:5]} for index in range(count)]
        write_records(tmp_path / f"{name}.jsonl", records)
    train = ["large.jsonl", "small-*.jsonl"]
    data = prepare(tmp_path, train=train, mix=[3, 2], eval_fraction=0.2)

    large, small = Counter(data.tensor("train", "labels").tolist()).values()
    assert small == round(large * 2 / 3)
    trained, held = (
        {tuple(row[row > 0]) for row in data.tensor(it, "input_ids")} for it in ("train", "eval")
    )
    assert len(trained) + len(held) == 110
    assert not trained & held
    with pytest.raises(InputError, match="give it less weight"):
        prepare(tmp_path, train=train, mix=[1, 1000])
    with pytest.raises(InputError, match="for each of the 2 entries"):
        prepare(tmp_path, train=train, mix=[1])


def write_table(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


@pytest.mark.parametrize("spell", [json.dumps, str, ", ".join, "|".join])
def test_a_table_may_spell_a_list_of_labels_in_many_ways(tmp_path, spell):
    records = random_records("multi-label", 30, seed=0)
    write_records(tmp_path / "rows.jsonl", records)
    write_table(tmp_path / "rows.csv", [it | {"labels": spell(it["labels"])} for it in records])
    clean, other = (prepare(tmp_path, "multi-label", train=f"rows.{it}") for it in ("jsonl", "csv"))
    assert (other.splits, other.label_names) == (clean.splits, list("abcd"))


def renamed(task, *names):
    return [dict(zip(names, it.values(), strict=False)) for it in random_records(task, 60, seed=0)]


SCORED = [it | {"score": i / 60} for i, it in enumerate(renamed("embedding", "text1", "text2"))]
JOINED = [it | {"labels": ";".join(it["labels"])} for it in random_records("multi-label", 60, 0)]


@pytest.mark.parametrize(
    ("family", "is_embedder", "records", "task"),
    [
        ("gpt2", False, random_records("preference", 60, seed=0), "preference"),
        ("bert", False, random_records("multi-label", 60, seed=0), "multi-label"),
        ("bert", False, JOINED, "multi-label"),
        ("bert", False, random_records("embedding", 60, seed=0), "embedding"),
        ("bert", True, renamed("embedding", "es", "en"), "embedding"),
        ("bert", True, SCORED, "embedding"),
        ("bert", False, SCORED, "regression"),
        ("bert", True, random_records("classification", 60, seed=0), "classification"),
    ],
)
def test_init_tells_the_task_from_the_rows(tmp_path, family, is_embedder, records, task):
    from nebula.models.pooling import Pooling
    from nebula.starter import draft

    source = write_description(family, tmp_path / "model")
    if is_embedder:
        Pooling(source, ["mean"]).write(source)
    data = jobs.Data([write_records(tmp_path / "rows.jsonl", records)])
    tables = draft.draft(
        jobs.Job(tmp_path / "job.toml", jobs.Model(str(source)), data, jobs.Train())
    )
    assert tables["model"][1].value == task
