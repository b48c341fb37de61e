"""Labels mean what the file means by them, or a message names the doubt."""

import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
import transformers

from nebula.data.classes import Classes
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.data.writer import IGNORED
from nebula.errors import InputError
from nebula.tasks import TASKS, preparation
from text_tasks import write_description, write_records


def labelled(*labels):
    return [{"text": "a film", "label": label} for label in labels]


def labels_of(data, split="train"):
    return data.tensor(split, "labels").tolist()


def model_with(folder, *names):
    config = transformers.AutoConfig.from_pretrained(write_description("bert", folder))
    config.id2label = dict(enumerate(names))
    config.save_pretrained(folder)
    return folder


def parquet(path, columns, features):
    """As the `datasets` library writes it."""
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)
    return path


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        (["Good", "good ", "Good", "bad", "GOOD."], ["bad", "Good"], [1, 1, 1, 0, 1]),
        (["1", 1.0, "1.0", 0, 10, "2", "2.00"], ["0", "1", "2", "10"], [1, 1, 1, 0, 3, 2, 2]),
        (["0100", "007", "042"], ["007", "042", "0100"], [2, 0, 1]),
        (["1.1", "1.10", "1.2", "1.1"], ["1.1", "1.10", "1.2"], [0, 1, 2, 0]),
        (["01", "1", "001"], ["001", "01", "1"], [1, 2, 0]),
        (["1", "1,5", "5", "1.5"], ["1", "1.5", "5"], [0, 1, 2, 1]),
        (["caf\u00e9", "cafe\u0301", "tea"], ["caf\u00e9", "tea"], [0, 0, 1]),
        ([True, "False", "true"], ["False", "true"], [1, 0, 1]),
        (["None", "NA", "null"], ["NA", "None", "null"], [1, 0, 2]),
        (["Arts, Crafts", "Arts", "Arts|Film"], ["Arts", "Arts, Crafts", "Arts|Film"], [1, 0, 2]),
        ([-1, 0, 1], ["-1", "0", "1"], [0, 1, 2]),
        ([-1, 1, 1, 1, 1], ["-1", "1"], [0, 1, 1, 1, 1]),
        ([-2, -1, 0, 1, 2], ["-2", "-1", "0", "1", "2"], [0, 1, 2, 3, 4]),
        (["+", "-", "0"], ["+", "-", "0"], [0, 1, 2]),
    ],
)
def test_classes_are_what_the_labels_mean(prepared, labels, names, numbers):
    data = prepared("classification", labelled(*labels))
    assert (data.label_names, labels_of(data)) == (names, numbers)


def test_merged_and_lone_labels_are_reported(prepared, capsys):
    prepared("classification", labelled(*["good", "bad"] * 40, "Good", "bda"))
    report = capsys.readouterr().err
    assert 'labels "good", "Good" are taken as one class' in report
    assert 'only one row has the label "bda"' in report


@pytest.mark.parametrize(
    ("classes", "mark", "keys"),
    [
        ([0, 1, 2], -1, {}),
        ([0, 1, 2], "-1.0", {}),
        ([0, 1], -100, {}),
        (["no", "yes"], "-", {}),
        ([0, 1], -1, {"label_names": ["no", "yes"]}),
        ([0, 1], -1, {"unlabelled": ["-1"]}),
        (["no", "yes"], "Skip", {"unlabelled": ["skip"]}),
        (["no", "yes"], None, {"unlabelled": [""]}),
        (["no", "yes"], None, {"skip_broken_rows": True}),
    ],
)
def test_rows_marked_as_unlabelled_are_left_out_and_counted(prepared, classes, mark, keys):
    numbers = list(range(len(classes)))
    data = prepared(
        "classification", labelled(mark, *classes * 4), labelled(*classes, mark), **keys
    )
    assert len(data.label_names) == len(classes)
    assert (labels_of(data), labels_of(data, "eval")) == (numbers * 4, numbers)
    counts = {"broken" if "skip_broken_rows" in keys else "unlabelled": 1}
    assert data.preparation["counts"] == {"train": counts, "eval": counts}


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("classification", [-1, *[0, 1] * 10]),
        ("classification", [-1, 0, 1, 2] * 3),
        ("classification", ["?", "no", "yes"]),
        ("regression", [-1, 0.5, 4.2]),
    ],
)
def test_a_label_that_may_be_a_mark_is_asked_about(prepared, task, labels):
    with pytest.raises(InputError, match=r"train.jsonl:1: .* unlabelled = \[.+\] .* = \[\]"):
        prepared(task, labelled(*labels))
    assert len(labels_of(prepared(task, labelled(*labels), unlabelled=[]))) == len(labels)
    data = prepared(task, labelled(*labels), unlabelled=[str(labels[0])])
    assert len(labels_of(data)) == len(labels) - labels.count(labels[0])


def test_a_scale_from_minus_one_does_not_index_listed_classes(prepared):
    with pytest.raises(InputError, match="has the label -1"):
        prepared("classification", labelled(-1, *[0, 1] * 9), label_names=["bad", "fair", "good"])


def test_words_marked_as_unlabelled_are_not_learned(prepared):
    data = prepared("token-classification", [{"tokens": "anna was in", "tags": [1, -100, 0]}])
    assert labels_of(data) == [[IGNORED, 1, IGNORED, 0, IGNORED]]


@pytest.mark.parametrize(
    "labels",
    [
        ["price", "size", "price,size"],
        ["a; b", "b; c", "c; a"],
        ["price", "size", "size|price"],
        ["haze", "road", "haze road"],
        ["['price']", "['size']"],
        ['["price", "size"]', "[]"],
        ["3", "12", "3,12"],
    ],
)
def test_several_labels_in_a_cell_are_refused(prepared, labels):
    with pytest.raises(InputError, match=r"train.jsonl:\d: .* only one class"):
        prepared("classification", labelled(*labels))
    assert prepared("classification", labelled(*labels), label_names=labels).label_names == labels


def test_evaluation_labels_are_mapped_by_name(prepared):
    data = prepared("classification", labelled("a", "b", "c"), labelled("C", "a"))
    assert labels_of(data, "eval") == [2, 0]
    assert labels_of(prepared("classification", labelled("00", "07"), labelled(7)), "eval") == [1]
    with pytest.raises(InputError, match=r'eval.jsonl:2: .* label "d", but .* "a", "b", "c"'):
        prepared("classification", labelled("a", "b", "c"), labelled("a", "d"))
    with pytest.raises(InputError, match=r'label "1.10", but'):
        prepared("classification", labelled("1.1", "1.2"), labelled("1.10"))


def test_numbers_never_index_names_that_were_only_sorted(job_for, tmp_path):
    job = job_for("classification", labelled("spam", "ham"), labelled(0, 1))
    with pytest.raises(InputError, match=r"eval.jsonl:1: .* order of their numbers"):
        preparation.prepare_cached(job)
    both = replace(job.data, train=[*job.data.train, *job.data.eval], eval=[])
    with pytest.raises(InputError, match=r"eval.jsonl:1: .* but .*train.jsonl names them"):
        preparation.prepare_cached(replace(job, data=both))

    setup = preparation.make_setup(job, Tokenizer(job, tokenizer_folder(job)))
    trained = replace(setup, classes=Classes(["ham", "spam"]))
    with pytest.raises(InputError, match="order of their numbers"):
        preparation.prepare_evaluation(job, trained, tmp_path)
    write_records(job.data.train[0], labelled(1, 0))  # then the names are the model's own
    assert labels_of(preparation.prepare_evaluation(job, trained, tmp_path), "eval") == [0, 1]


def test_listed_classes_keep_their_order_and_name_numbered_labels(prepared):
    data = prepared("classification", labelled("no", 0, "2"), label_names=["yes", "no", "maybe"])
    assert labels_of(data) == [1, 0, 2]


def test_a_model_that_knows_the_classes_keeps_their_order(prepared, tmp_path):
    source = model_with(tmp_path / "model", "POSITIVE", "NEGATIVE")
    data = prepared("classification", labelled("negative", "positive"), source=source)
    assert (data.label_names, labels_of(data)) == (["POSITIVE", "NEGATIVE"], [1, 0])


def test_a_parquet_schema_names_the_classes(prepared, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["pos", "neg"]}}
    path = parquet(tmp_path / "a.parquet", {"text": ["a"] * 3, "label": [1, -1, 0]}, features)
    data = prepared("classification", path, labelled("neg", 0))
    assert (data.label_names, labels_of(data)) == (["pos", "neg"], [1, 0])
    assert labels_of(data, "eval") == [1, 0]

    data = prepared("classification", path, labelled(0), model_with(tmp_path / "m", "NEG", "POS"))
    assert (labels_of(data), labels_of(data, "eval")) == ([0, 1], [1])
    assert labels_of(prepared("classification", path, label_names=["neg", "pos"])) == [0, 1]
    assert labels_of(prepared("classification", path, label_names=["good", "bad"])) == [1, 0]
    assert labels_of(prepared("regression", path, unlabelled=["-1"])) == [[1], [0]]


@pytest.mark.parametrize("notation", ["Sequence", "List", None])
def test_a_parquet_schema_names_the_tags(prepared, tmp_path, notation):
    tag = {"_type": "ClassLabel", "names": ["O", "B-PER", "I-PER", "B-LOC"]}
    features = {"ner_tags": {"_type": notation, "feature": tag} if notation else [tag]}
    columns = {"tokens": [["anna", "in", "paris"]], "ner_tags": [[1, 0, 3]]}
    path = parquet(tmp_path / "a.parquet", columns, features)
    data = prepared("token-classification", path, path)
    assert (data.label_names, labels_of(data)) == (tag["names"], [[IGNORED, 1, 0, 3, IGNORED]])
    assert (
        TASKS["token-classification"].prediction_scores(data, data.tensor("eval", "labels"))["f1"]
        == 1
    )


def test_a_mark_among_the_evaluation_scores_is_asked_about(prepared):
    with pytest.raises(InputError, match=r"eval.jsonl:2: .* unlabelled = \[-1\]"):
        prepared("regression", labelled(0.5, 4), labelled(2, -1.0))


def test_an_onnx_head_keeps_its_classes_where_the_data_has_only_some(job_for, tmp_path):
    folder = model_with(tmp_path / "model", "pos", "neutral", "neg")
    job = job_for("classification", labelled("neg", "pos"), source=folder / "model.onnx")
    data = preparation.prepare_cached(job)
    assert (data.label_names, labels_of(data)) == (["pos", "neutral", "neg"], [2, 0])


def test_comments_in_conll_are_not_words(prepared, tmp_path):
    (tmp_path / "a.conll").write_text(
        "# sent_id = 1\n# text = anna #\nanna B-PER\n# O\n\n# id 7f\tdomain=en\nwas O\n"
    )
    data = prepared("token-classification", tmp_path / "a.conll")
    assert data.label_names == ["B-PER", "O"]
    assert [[n for n in row if n != IGNORED] for row in labels_of(data)] == [[0, 1], [1]]


def test_a_word_without_a_token_is_counted(prepared):
    data = prepared("token-classification", [{"tokens": ["anna", "", "in"], "tags": [0, 1, 2]}])
    assert labels_of(data) == [[IGNORED, 0, 2, IGNORED]]
    assert data.preparation["counts"]["train"] == {"empty_words": 1}


@pytest.mark.parametrize(
    ("record", "span"),
    [
        ({"context": "anna in anna", "answer_text": "anna", "answer_start": "8"}, [5, 5]),
        ({"context": "anna in anna", "answer": {"text": "anna", "answer_start": 8.0}}, [5, 5]),
        ({"context": "1 in [1]", "answer": "[1]"}, [5, 7]),
    ],
)
def test_an_answer_is_where_the_file_says(prepared, record, span):
    assert labels_of(prepared("question-answering", [{"question": "who", **record}])) == [span]


def test_an_answer_that_fits_no_window_is_counted(prepared):
    record = {"question": "who", "context": "in " * 20, "answer": "in " * 16}
    data = prepared("question-answering", [record], max_length=16)
    assert data.preparation["counts"]["train"] == {"windowed": 1, "answer_split": 1}


@pytest.mark.parametrize(
    ("task", "column", "marked"),
    [("regression", "text", "[CLS] a film [SEP]"), ("seq2seq", "target", "a film </s>")],
)
def test_a_text_with_its_own_special_tokens_gets_no_second_ones(prepared, task, column, marked):
    record = {"text": "a film", "target": "a film", "label": 1}
    record.pop("target" if task == "regression" else "label")
    plain, data = (prepared(task, [record | {column: text}]) for text in ("a film", marked))
    assert data.splits == plain.splits
