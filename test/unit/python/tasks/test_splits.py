"""Training and evaluation rows are disjoint, and each split is whole."""

import random
from dataclasses import replace

import pytest

from nebula.errors import InputError
from nebula.tasks import preparation
from nebula.tasks.splits import Splits
from text_tasks import random_records, write_records


def scored(*scores):
    return [{"text": "a", "score": score} for score in scores]


def scores_of(data):
    return [data.tensor(split, "labels").ravel().tolist() for split in ("train", "eval")]


def test_eval_fraction_splits_rows_exactly_and_from_all_over(prepared):
    train, held = scores_of(prepared("regression", scored(*range(200)), eval_fraction=0.1))
    assert len(held) == 20
    assert sorted(train + held) == list(range(200))
    assert min(held) < 50 and max(held) > 150


@pytest.mark.parametrize(
    ("lengths", "held"),
    [([20], [18, 19]), ([10, 20], [9, 28, 29]), ([1] * 20, [9, 19]), ([3], [2])],
)
def test_eval_fraction_takes_the_end_of_each_running_text(job_for, tmp_path, lengths, held):
    lines, paths = iter(range(100)), [tmp_path / f"{n}.txt" for n in range(len(lengths))]
    for path, length in zip(paths, lengths, strict=True):
        path.write_text("".join(f"{next(lines)}\n" for _ in range(length)))
    job = job_for("causal-lm", paths[0], eval_fraction=0.1)
    splits = Splits(replace(job, data=replace(job.data, train=paths)))

    def own(split):
        return [int(row.text[0].value) for row, is_own in splits.memberships(split) if is_own]

    assert own("eval") == held
    assert own("train") == [line for line in range(sum(lengths)) if line not in held]


def test_a_pattern_does_not_take_in_the_evaluation_file(job_for, tmp_path, capsys):
    job = job_for("regression", scored(1, 2), scored(3, 4))
    write_records(tmp_path / "copy.jsonl", scored(3, 4))
    matched = sorted(tmp_path.glob("*.jsonl"))
    data = preparation.prepare_cached(replace(job, data=replace(job.data, train=matched)))
    assert scores_of(data) == [[1, 2], [3, 4]]
    assert '"copy.jsonl", "eval.jsonl" is kept for evaluation' in capsys.readouterr().err


def test_a_copy_of_a_file_does_not_put_held_out_rows_back(job_for, tmp_path, capsys):
    job = job_for("regression", scored(*range(10)), eval_fraction=0.2)
    both = [*job.data.train, write_records(tmp_path / "copy.jsonl", scored(*range(10)))]
    train, held = scores_of(
        preparation.prepare_cached(replace(job, data=replace(job.data, train=both)))
    )
    assert sorted(train + held) == list(range(10))
    assert '"copy.jsonl" is a copy of another file' in capsys.readouterr().err


def test_scoring_on_the_training_rows_is_pointed_out(prepared, capsys):
    assert scores_of(prepared("regression", scored(5, 6), scored(5, 6))) == [[5, 6], [5, 6]]
    assert "2 of the 2 evaluation rows are training rows too" in capsys.readouterr().err


def test_evaluation_rows_in_a_training_file_are_not_trained_on(prepared, tmp_path):
    (tmp_path / "dev.csv").write_text(
        "text,score\n" + "".join(f"a,{n}.0\n" for n in range(80, 140))
    )
    data = prepared("regression", scored(*range(100)), tmp_path / "dev.csv")
    assert scores_of(data) == [list(range(80)), list(range(80, 140))]
    assert data.preparation["counts"]["train"] == {"in_evaluation": 20}


def test_a_few_shared_rows_are_counted(prepared, capsys):
    data = prepared("regression", scored(*range(100)), scored(*range(97, 140)))
    assert data.splits["train"]["rows"] == 100
    assert "3 of the 43 evaluation rows are training rows too" in capsys.readouterr().err


def test_rows_that_recur_by_chance_stay(prepared):
    draw = random.Random(0)
    train, held = ([draw.randrange(1000) for _ in range(count)] for count in (400, 100))
    assert len(set(train) & set(held)) > 20
    data = prepared("regression", scored(*train), scored(*held))
    assert (scores_of(data), data.preparation["notes"]) == ([train, held], [])


def test_the_end_of_a_book_is_not_trained_on_if_it_is_scored(prepared, tmp_path):
    lines = [f"anna:\nthe film was good in the city of paris in {n}\n" for n in range(40)]
    (tmp_path / "book.txt").write_text("".join(lines))
    (tmp_path / "end.txt").write_text("".join(lines[28:]))
    data = prepared("causal-lm", tmp_path / "book.txt", tmp_path / "end.txt")
    assert data.preparation["counts"]["train"] == {"in_evaluation": 12}


@pytest.mark.parametrize(
    ("task", "spoilt"),
    [
        ("regression", {"score": "n/a"}),
        ("token-classification", {"tags": ["O"]}),
        ("question-answering", {"answer": "elsewhere"}),
        ("causal-lm", {"prompt": [{"role": "user"}]}),
    ],
)
def test_rows_that_a_task_cannot_use_are_broken_too(prepared, task, spoilt):
    good = random_records(task, 3, seed=0)
    bad = good[0] | spoilt
    with pytest.raises(InputError, match=r"train.jsonl:2: "):
        prepared(task, [good[0], bad, *good[1:]])
    data = prepared(task, [good[0], bad, *good[1:]], skip_broken_rows=True)
    assert data.splits["train"]["rows"] == 3
    assert data.preparation["counts"]["train"] == {"broken": 1}
    with pytest.raises(InputError, match=r"train.jsonl:2: .* 2 of the file's 3 rows are broken"):
        prepared(task, [good[0], bad, bad], skip_broken_rows=True)


def test_broken_rows_are_counted_once(prepared, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,score\na,1\nb\nc,2\nd,3\ne,f,4\n")
    data = prepared("regression", tmp_path / "a.csv", eval_fraction=0.3, skip_broken_rows=True)
    assert sorted(score for split in scores_of(data) for score in split) == [1, 2, 3]
    assert data.preparation["counts"] == {"train": {"broken": 2}, "eval": {}}
    assert "2 rows left out for being broken (first at a.csv:3)" in capsys.readouterr().err
