"""From files to tensors: classes, tokens, labels, and what is reported on the way."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import transformers

from nebula.data.writer import IGNORED
from nebula.errors import InputError
from nebula.tasks import TASKS, preparation
from text_tasks import make_job, random_records


@pytest.fixture
def tokenizer(description):
    return lambda family: transformers.AutoTokenizer.from_pretrained(description(family))


def labelled(*labels):
    return [{"text": "a film", "label": label} for label in labels]


def unpadded(data, name, split="train", axis="sequence"):
    rows = zip(data.tensor(split, name), data.tensor(split, f"lengths.{axis}"), strict=True)
    return [row[:length].tolist() for row, length in rows]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_token_ids_are_the_tokenizers_own(prepared, description, tokenizer, family):
    texts = [
        "Café crème",
        "Cafe\u0301",
        "жук 猫 👩‍💻",
        " spaced\u00a0out ",
        "null",
        "NA",
        "city " * 40,
    ]
    records = [{"text": text, "label": i % 2} for i, text in enumerate(texts)]
    data = prepared("classification", records, source=description(family), max_length=24)
    expected = tokenizer(family)(texts, truncation=True, max_length=24)
    assert unpadded(data, "input_ids") == expected["input_ids"]
    assert unpadded(data, "attention_mask") == expected["attention_mask"]


def test_pairs_are_cut_as_the_tokenizer_cuts_them_and_counted(prepared, tokenizer):
    records = random_records("classification", 300, seed=1)
    data = prepared("classification", records, max_length=12)
    pairs = [[record[name] for record in records] for name in ("premise", "hypothesis")]
    for name, expected in tokenizer("bert")(*pairs, truncation=True, max_length=12).items():
        assert unpadded(data, name) == expected
    too_long = sum(len(ids) > 12 for ids in tokenizer("bert")(*pairs)["input_ids"])
    assert data.preparation["counts"]["train"] == {"truncated": too_long}


def test_rows_that_lose_every_label_are_counted_and_reported(prepared, capsys):
    long, short = ({"prompt": "the city" * n, "completion": "was good"} for n in (20, 1))
    data = prepared("causal-lm", [short, long, long, {**short, "prompt": " "}], max_length=8)
    assert data.splits["train"]["rows"] == 1
    assert data.preparation["counts"]["train"] == {"no_labels": 2, "empty": 1}
    note = "2 rows left out for having no label within max_length (first at train.jsonl:2)"
    assert note in capsys.readouterr().err
    with pytest.raises(InputError, match=r"no train row is left: .* raise max_length"):
        prepared("causal-lm", [long], max_length=8)


def test_masking_follows_bert(prepared, tokenizer):
    records = [{"text": "the film was good in the city " * 4}] * 400
    data, bert = prepared("masked-lm", records), tokenizer("bert")
    ids, labels = (data.tensor("train", name).astype(int) for name in ("input_ids", "labels"))
    chosen = labels != IGNORED
    assert (np.where(chosen, labels, ids) == bert(records[0]["text"])["input_ids"]).all()
    assert not chosen[:, [0, -1]].any()
    assert chosen[:, 1:-1].mean() == pytest.approx(0.15, abs=0.01)
    assert (ids[chosen] == bert.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (ids[chosen] == labels[chosen]).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_each_word_is_tagged_once_even_across_windows(prepared, description, family):
    records = random_records("token-classification", 50, seed=3)
    data = prepared("token-classification", records, records, description(family), max_length=8)
    labels = data.tensor("eval", "labels").astype(int)
    tags = [data.label_names[label] for label in labels[labels != IGNORED]]
    assert tags == [tag for record in records for tag in record["tags"]]
    perfect = TASKS["token-classification"].prediction_scores(data, labels)
    assert perfect == {"precision": 1, "recall": 1, "f1": 1}


def test_a_words_first_token_carries_its_tag(prepared):
    data = prepared("token-classification", [{"tokens": "anna xyz was", "tags": "B-PER I-PER O"}])
    assert unpadded(data, "labels") == [[IGNORED, 0, 1, IGNORED, IGNORED, 2, IGNORED]]


def test_answer_labels_follow_the_windows(prepared, tokenizer):
    passage = "anna was in the city . the film was bad . anna is in paris"
    answers = {"text": ["anna is"], "answer_start": [passage.index("anna is")]}
    records = [{"question": "who", "context": passage, "answers": answers}]
    data = prepared("question-answering", records, max_length=12, task_keys={"stride": 3})
    bert = tokenizer("bert")
    assert bert.batch_decode(unpadded(data, "input_ids")) == [
        "[CLS] who [SEP] anna was in the city. the film [SEP]",
        "[CLS] who [SEP]. the film was bad. anna is [SEP]",
        "[CLS] who [SEP]. anna is in paris [SEP]",
    ]
    assert data.tensor("train", "labels").tolist() == [[0, 0], [9, 10], [4, 5]]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_logits_at_the_labels_answer_every_question(prepared, description, family):
    records = random_records("question-answering", 60, seed=4)
    records = [{**record, "question": "who"} for record in records]
    records.append({"question": "who", "context": "the city", "answer": ""})
    data = prepared("question-answering", records, records, description(family), max_length=28)
    labels = data.tensor("eval", "labels")
    logits = np.eye(28)[labels]
    assert TASKS["question-answering"].prediction_scores(data, logits) == {
        "exact_match": 1,
        "f1": 1,
    }


def test_the_decoder_reads_the_target_shifted(prepared, tokenizer):
    records, t5 = [{"source": "the city", "target": "a good film"}], tokenizer("t5")
    data = prepared("seq2seq", records, prefix="who is ", max_target_length=3)
    target = t5("a good")["input_ids"]
    assert unpadded(data, "input_ids") == [t5("who is the city")["input_ids"]]
    assert data.tensor("train", "labels").tolist() == [target]
    assert data.tensor("train", "decoder_input_ids").tolist() == [[0, *target[:-1]]]
    assert data.preparation["counts"]["train"] == {"target_truncated": 1}


@pytest.mark.parametrize(
    ("task", "records", "keys", "message"),
    [
        ("classification", labelled("a", "a"), {}, "needs two classes"),
        ("classification", labelled("a", None), {}, ':2: column "label" is empty'),
        ("classification", labelled("a", ["a", "b"]), {}, ":2: .* only one class"),
        ("classification", labelled(0, 1), {"max_length": 65}, "takes at most 64"),
        ("classification", labelled(0, 1), {"max_length": 3}, "needs at least"),
        (
            "classification",
            labelled(0, 1),
            {"task_keys": {"stride": 3}},
            "only to the tasks question-answering",
        ),
        ("classification", labelled(0, 1), {"encoding": "ansi1"}, "no known encoding"),
        ("masked-lm", [{"text": "\ud83d"}], {}, ":1: .* half of a Unicode surrogate"),
        ("masked-lm", [{"a": "x", "b": "y"}], {"text": ["a", "b"]}, "takes 1 text column"),
        ("token-classification", [{"tokens": "a b c", "tags": "O X"}], {}, "2 tags for 3 words"),
        ("token-classification", [{"tokens": "a", "tags": "['O']"}], {}, "as Python prints it"),
        (
            "question-answering",
            [{"question": "who", "context": "anna", "answer": "paris"}],
            {},
            ':1: .* "paris", which is not in the passage',
        ),
        ("seq2seq", [{"source": "a", "target": float("nan")}], {}, ':1: column "target" is empty'),
        ("causal-lm", [{"prompt": "a", "completion": float("nan")}], {}, '"completion" is empty'),
        ("seq2seq", [{"source": "a", "target": "b"}], {"unlabelled": ["-"]}, "only to classes"),
        ("seq2seq", [{"source": "a", "target": " "}], {}, ':1: column "target" is empty'),
    ],
)
def test_faults_are_named(prepared, task, records, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(task, records, **keys)


def test_a_column_that_the_label_needs_is_not_dropped_in_silence(prepared):
    records = [{"question": "who", "context": "anna was good", "answer": "anna"}]
    with pytest.raises(InputError, match=':1: column "context" seems to belong with "question"'):
        prepared("seq2seq", records)
    assert prepared("seq2seq", records, text=["question"]).splits["train"]["rows"] == 1
    pairs = [{"premise": "a", "hypothesis": "b", "label": label} for label in (0, 1)]
    with pytest.raises(InputError, match=r'eval.jsonl: this has text "premise" and label'):
        prepared("classification", pairs, [{"premise": "a", "label": 0}])


def test_the_cache_goes_by_content(prepared):
    first = prepared("classification", labelled(0, 1))
    assert prepared("classification", labelled(0, 1)).folder == first.folder
    assert prepared("classification", labelled(1, 0)).folder != first.folder
    assert prepared("classification", labelled(0, 1), prefix="a ").folder != first.folder


def test_a_folder_is_reused_but_never_replaced(job_for, tmp_path):
    job, out = job_for("classification", labelled(0, 1)), tmp_path / "out" / "data"
    first = preparation.prepare(job, out)
    assert preparation.prepare(job, out) == first
    with pytest.raises(InputError, match="remove it, or choose another folder"):
        preparation.prepare(replace(job, data=replace(job.data, max_length=9)), out)
    with pytest.raises(InputError, match="is empty"):
        preparation.prepare(job_for("classification", labelled(0, 1, "")), out.parent / "failed")
    assert list(out.parent.iterdir()) == [out]


def test_a_damaged_cache_entry_is_made_again(prepared):
    first = prepared("classification", labelled(0, 1))
    (first.folder / "train.safetensors").write_bytes(b"cut")
    assert not first.is_whole()
    assert prepared("classification", labelled(0, 1)).tensor("train", "labels").tolist() == [0, 1]


def test_a_folder_of_an_earlier_release_is_reused_only_with_the_same_tensors(
    job_for, tmp_path, monkeypatch
):
    job = job_for("classification", labelled(0, 1, 2))
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_REVISION", 1)
        same = preparation.prepare(job, tmp_path / "same")
        patch.setattr(TASKS["classification"], "is_empty", lambda row: row.label.value == 2)
        other = preparation.prepare(job, tmp_path / "other")
    assert preparation.prepare(job, same.folder).splits == same.splits
    with pytest.raises(InputError, match="remove it, or choose another folder"):
        preparation.prepare(job, other.folder)
    assert other.is_whole()


def test_the_key_of_the_sources_is_that_of_the_first_release(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    (tmp_path / "train.csv").write_text("text,label\n")
    job = make_job(tmp_path / "model", "classification", tmp_path / "train.csv", max_length=9)
    key = "b0e4a61e51df8206fa1fc9ac2ddbad5dbc7fa6afabec36121d488d2a480c200f"
    assert preparation.sources_key(job) == key
    assert preparation.sources_key(replace(job, data=replace(job.data, unlabelled=[]))) != key


# Prints the process's peak memory in kB, and whether PyTorch was loaded.
PREPARE = """
import re, sys
from nebula.cli import main
assert main(sys.argv[1:]) == 0
status = open("/proc/self/status").read()
print(re.search(r"VmHWM:\\s*(\\d+)", status)[1], "torch.nn" in sys.modules)
"""


def test_ten_times_the_data_takes_the_same_memory_and_no_pytorch(tmp_path, description):
    def peak_kb(rows):
        notes = "x" * 2000  # 40 MB in the larger file, which holding its records would show
        lines = (f"{'the film was good ' * 10},{i % 2},{notes}\n" for i in range(rows))
        (tmp_path / "a.csv").write_text("text,label,notes\n" + "".join(lines))
        (tmp_path / "job.toml").write_text(
            f'[model]\nsource = "{description("bert")}"\ntask = "classification"\n'
            '[data]\ntrain = "a.csv"\neval_fraction = 0.1\n'
        )
        command = ["prepare", tmp_path / "job.toml", "--out", tmp_path / str(rows)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        output = subprocess.check_output([sys.executable, "-c", PREPARE, *command], env=environment)
        peak, has_pytorch = output.split()
        assert has_pytorch == b"False"
        return int(peak)

    assert peak_kb(20_000) < peak_kb(2_000) + 8_000
