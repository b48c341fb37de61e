"""What `nebula init` guesses from a model and a file, and how it writes that down."""

import csv
import random
import tomllib

import pytest

import text_tasks
from nebula.errors import InputError
from nebula.job import Data, Job, Model, Train
from nebula.models.size import Size
from nebula.starter import draft, files, job_text, memory, recipe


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


@pytest.mark.parametrize(
    ("family", "first", "other", "values", "label"),
    [
        ("bert", "sentence_a", "sentence_b", sentences(40, seed=1), "label"),
        ("bert", "text", "title", sentences(10, seed=1) + [""] * 30, "label"),
        ("bert", "text", "aspect", ["film", "city"] * 20, "label"),
        (
            "t5",
            "question",
            "background",
            [" ".join(sentences(4, n // 4)) for n in range(40)],
            "answer",
        ),
    ],
)
def test_text_that_the_label_may_need_is_asked_about(
    family, first, other, values, label, description, tmp_path
):
    labels = sentences(40, seed=2) if family == "t5" else [0, 0, 1, 1] * 10
    path = write_table(tmp_path / "rows.csv", {first: sentences(40), other: values, label: labels})
    with pytest.raises(InputError, match=f"may depend on .*{other}.* to use that alone"):
        drafted(description(family), path)
    assert drafted(description(family), path, text=[first])["data"]["text"] == first


@pytest.mark.parametrize("count", [2, 40])
@pytest.mark.parametrize(
    ("prompt", "passage", "label"),
    [("instruction", "input", "output"), ("prompt", "context", "completion")],
)
def test_a_prompt_keeps_its_passage_and_system_message(
    prompt, passage, label, count, description, tmp_path
):
    rows = [
        {prompt: a, label: b, "system": c, **({passage: d} if index % 2 else {})}
        for index, (a, b, c, d) in enumerate(
            zip(*(sentences(40, n) for n in range(4)), strict=True)
        )
    ]
    path = text_tasks.write_records(tmp_path / "rows.jsonl", rows[:count])
    data = drafted(description("gpt2"), path)["data"]
    assert (data["text"], data["label"]) == ([prompt, passage], label)


def test_what_is_never_guessed_is_written_as_given(description, tmp_path):
    path = write_table(tmp_path / "rows.csv", {"text": sentences(40), "label": [0, 1, 2, 9] * 10})
    path.write_text(path.read_text() + "a,b,c\n")
    with pytest.raises(InputError, match="--skip-broken-rows"):
        drafted(description("bert"), path)
    data = drafted(description("bert"), path, skip_broken_rows=True, unlabelled=["9"])["data"]
    assert (data["skip_broken_rows"], data["unlabelled"]) == (True, "9")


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


def test_a_table_stays_on_its_line(tmp_path):
    (line,) = job_text.lines([job_text.Setting("lora", {"rank": 16}, "why")], tmp_path / "j")
    assert tomllib.loads(line) == {"lora": {"rank": 16}}


def test_files_of_several_forms_keep_their_own_columns(description, tmp_path):
    chat = [{"role": "user", "content": "who"}, {"role": "assistant", "content": "anna"}]
    records = [{"messages": chat}] * 20 + [{"instruction": s, "output": s} for s in sentences(20)]
    job = drafted(description("gpt2"), text_tasks.write_records(tmp_path / "rows.jsonl", records))
    assert job["model"]["task"] == "causal-lm"
    assert not {"text", "label"} & job["data"].keys()


def test_instructions_with_short_answers_are_no_classes(description, tmp_path):
    columns = {"instruction": sentences(40), "output": ["yes", "no"] * 20}
    job = drafted(description("gpt2"), write_table(tmp_path / "rows.csv", columns))
    assert job["model"]["task"] == "causal-lm"


@pytest.mark.parametrize(
    ("billions", "gigabytes", "wants_lora", "expected"),
    [
        (0.1, 16, False, {}),
        (0.1, 16, True, {"lora"}),
        (0.4, 8, False, {"lora"}),
        (7, 32, False, {"lora"}),
        (7, 16, False, {"lora", "int8"}),
        (7, 8, False, {"lora", "int4"}),
    ],
)
def test_the_mildest_settings_that_fit_are_proposed(billions, gigabytes, wants_lora, expected):
    found = memory.settings(Size(billions * 1e9, 1e7, 2), gigabytes * 10**9, wants_lora=wants_lora)
    assert {it.value if it.key == "quantize" else it.key for it in found} == set(expected)
