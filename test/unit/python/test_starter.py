"""What `nebula init` guesses from a model and a file, and how it writes that down."""

import csv
import random
import tomllib

import pytest

import text_tasks
from nebula.errors import InputError
from nebula.job import Data, Job, Model, Train
from nebula.starter import draft, files, job_text, recipe


def drafted(source, path, task=None, **data):
    """The job, as a TOML reader finds it."""
    file = path.parent / "job.toml"
    tables = draft.draft(Job(file, Model(str(source), task), Data([path], **data), Train()))
    return tomllib.loads(job_text.write(tables, file, "nebula train job.toml"))


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(text_tasks.WORDS, k=draw.randint(4, 9))) for _ in range(count)]


def write_table(path, columns, before="", **dialect):
    with path.open("w", newline="") as file:
        file.write(before)
        csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


@pytest.mark.parametrize("task", sorted(text_tasks.FAMILY_OF_TASK))
def test_each_task_is_told_from_its_usual_columns(task, description, tmp_path):
    path = tmp_path / "rows.jsonl"
    text_tasks.write_records(path, text_tasks.random_records(task, 60, seed=0))
    job = drafted(description(text_tasks.FAMILY_OF_TASK[task]), path)
    assert job["model"]["task"] == task
    assert job["data"]["eval_fraction"] == 0.1


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (["happy", "sad"] * 20, "classification"),
        ([1, 2, 3, 4, 5] * 8, "classification"),
        ([index / 7 for index in range(40)], "regression"),
    ],
)
def test_unusual_columns_are_told_by_what_they_hold(values, task, description, tmp_path):
    columns = {
        "Nr": range(40),
        "Mood": values,
        "Link": [f"https://example.org/a/long/address/of/review/{index}" for index in range(40)],
        "What they wrote": sentences(40),
        "Day": ["2024-03-01", "2024-03-02"] * 20,
    }
    job = drafted(description("bert"), write_table(tmp_path / "rows.csv", columns))
    assert job["model"]["task"] == task
    assert (job["data"]["text"], job["data"]["label"]) == ("What they wrote", "Mood")


@pytest.mark.parametrize("names", [("text", "label"), ("What they wrote", "Mood")])
def test_a_title_and_semicolons_change_nothing(names, description, tmp_path):
    columns = dict(zip(names, [sentences(40), ["yes", "no"] * 20], strict=True))
    path = tmp_path / "rows.csv"
    clean = drafted(description("bert"), write_table(path, columns))
    write_table(path, columns, before="Reviews of May\r\n\r\n", delimiter=";")
    assert drafted(description("bert"), path) == clean
    write_table(path, columns, before="Reviews, May 2024\r\n\r\n")
    assert drafted(description("bert"), path) == clean


def test_given_columns_replace_the_guess(description, tmp_path):
    columns = {"text": sentences(40), "label": [0, 1] * 20, "stars": [1, 2, 3, 4] * 10}
    path = write_table(tmp_path / "rows.csv", columns)
    job = drafted(description("bert"), path, "regression", label="STARS")
    assert (job["model"]["task"], job["data"]["label"]) == ("regression", "stars")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a good film": sentences(40), "1": [0, 1] * 20}, {}, "first line .* looks like data"),
        ({"text": sentences(40), "label": ["yes"] * 40}, {}, 'has only "yes"'),
        ({"text": sentences(40), "label": [0, 1] * 20}, {"label": "lable"}, 'no column "lable"'),
        ({"a": range(40), "b": range(40)}, {}, "cannot tell which columns"),
        (
            {"review": sentences(40), "stars": [1, 2] * 20, "country": ["de", "fr"] * 20},
            {},
            'each of "stars", "country" could be the label',
        ),
        ({"text": [], "label": []}, {}, "no rows"),
    ],
)
def test_a_file_that_cannot_train_is_refused(columns, options, message, description, tmp_path):
    with pytest.raises(InputError, match=message):
        drafted(description("bert"), write_table(tmp_path / "rows.csv", columns), **options)


def test_a_development_file_beside_the_training_file_is_scored_on(description, tmp_path):
    for name in ("rt-train.csv", "rt-dev.csv", "rt-test.csv", "other-dev.csv"):
        write_table(tmp_path / name, {"text": sentences(20), "label": [0, 1] * 10})
    (path,) = files.training_files([tmp_path])
    data = drafted(description("bert"), path)["data"]
    assert (data["train"], data["eval"]) == ("rt-train.csv", "rt-dev.csv")
    with pytest.raises(InputError, match=r"rt-test\.csv: .* not for training"):
        files.training_files([path, tmp_path / "rt-test.csv"])


def test_names_stay_text(description, tmp_path):
    name, label = '<img src=x> "a"\\', "x\n[train]\nsteps = 1"
    path = write_table(tmp_path / f"{name}.csv", {name: sentences(40), "label": [label, "y"] * 20})
    job = drafted(description("bert"), path)
    assert (job["data"]["train"], job["data"]["text"]) == (f"{name}.csv", name)
    assert "steps" not in job["train"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (3, {"epochs": 10, "batch_size": 3}),
        (400, {"epochs": 4, "batch_size": 8}),
        (10_000, {"epochs": 3, "batch_size": 32}),
        (10**6, {"steps": 2000, "batch_size": 32}),
    ],
)
def test_the_first_run_is_neither_too_short_nor_endless(rows, expected):
    settings = recipe.schedule(rows, mean_tokens=20, is_evaluated=False)
    assert {setting.key: setting.value for setting in settings[:2]} == expected


def test_a_folder_is_not_written_as_a_hub_name(tmp_path):
    (tmp_path / "org/model").mkdir(parents=True)
    lines = job_text.lines([job_text.Setting("source", tmp_path / "org/model")], tmp_path / "j")
    assert lines == ['source = "./org/model"']
