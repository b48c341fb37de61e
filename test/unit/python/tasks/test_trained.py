"""Scores and predictions of a saved model, against what transformers gives for single rows."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import starting
from nebula.cli import main
from nebula.data.tokenizer import Tokenizer
from nebula.data.writer import IGNORED
from nebula.tasks import TASKS, preparation, trained
from nebula.tasks.engines import OnnxEngine
from nebula.tasks.task import Decoding
from text_tasks import FAMILY_OF_TASK, make_job, random_records, write_model, write_records


@pytest.fixture(scope="module")
def saved(tmp_path_factory, description):
    """Gives a folder with data, a job and a model/ for a task."""

    @functools.cache
    def for_task(name):
        folder = tmp_path_factory.mktemp(name)
        source = shutil.copytree(description(FAMILY_OF_TASK[name]), folder / "model")
        records = write_records(folder / "data.jsonl", random_records(name, 12, seed=0))
        job = make_job(source, name, records, records, max_length=16)
        write_model(
            source, TASKS[name], **TASKS[name].model_config(preparation.prepare_cached(job))
        )
        (folder / "job.toml").write_text(
            f'[model]\nsource = "./model"\ntask = "{name}"\n'
            '[data]\ntrain = "data.jsonl"\neval = "data.jsonl"\nmax_length = 16\n'
        )
        return folder, job

    return for_task


@pytest.fixture
def predict(saved, capsys):
    def run(name, *arguments, model=None):
        folder, _ = saved(name)
        capsys.readouterr()
        command = ["predict", folder / "job.toml", model or folder, *arguments]
        assert main(list(map(str, command))) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def load(folder, name):
    model = getattr(transformers, TASKS[name].auto_class).from_pretrained(folder / "model")
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder / "model")


def own_loss(model, name, data, row):
    """transformers' loss for one unpadded row, and the number of targets that it is a mean of."""

    def tensor(key, axis="sequence"):
        values = data.tensor("eval", key)[row : row + 1]
        values = values[:, : data.tensor("eval", f"lengths.{axis}")[row]] if axis else values
        return torch.tensor(values.tolist())

    inputs = {key: tensor(key) for key in TASKS[name].graph_inputs(data) if "decoder" not in key}
    if name == "question-answering":
        starts, ends = tensor("labels", None).T
        return model(**inputs, start_positions=starts, end_positions=ends).loss.item(), 2
    axis = {"classification": None, "regression": None, "seq2seq": "target_sequence"}
    labels = tensor("labels", axis.get(name, "sequence"))
    return model(**inputs, labels=labels).loss.item(), int((labels != IGNORED).sum())


@pytest.mark.parametrize(
    ("name", "scores"),
    {
        "classification": "accuracy macro_f1 matthews",
        "regression": "rmse pearson spearman",
        "token-classification": "accuracy precision recall f1",
        "question-answering": "accuracy exact_match f1",
        "masked-lm": "accuracy perplexity",
        "causal-lm": "accuracy perplexity",
        "seq2seq": "accuracy perplexity bleu chrf",
    }.items(),
)
def test_the_loss_is_that_of_transformers_on_unpadded_rows(saved, name, scores):
    folder, job = saved(name)
    data, (model, _) = preparation.prepare_cached(job), load(folder, name)
    rows = [own_loss(model, name, data, row) for row in range(data.splits["eval"]["rows"])]
    losses, targets = zip(*rows, strict=True)
    result = trained.evaluate(job, folder)
    assert result["loss"] == pytest.approx(np.average(losses, weights=targets), rel=1e-5)
    assert list(result) == ["loss", *scores.split()]


@pytest.mark.parametrize("name", [name for name in FAMILY_OF_TASK if name != "masked-lm"])
def test_a_file_gives_a_line_for_each_row(saved, predict, name):
    assert len(predict(name, "--input", saved(name)[0] / "data.jsonl")) == 12


def test_classification_agrees_with_the_pipeline(saved, predict):
    pipeline = transformers.pipeline("text-classification", saved("classification")[0] / "model")
    expected = pipeline({"text": "a good film", "text_pair": "who"})
    (result,) = predict("classification", "--text", "a good film", "--text", "who")
    assert result == pytest.approx(expected)


def test_masks_are_filled_as_by_the_pipeline(saved, predict):
    pipeline = transformers.pipeline("fill-mask", saved("masked-lm")[0] / "model")
    (result,) = predict("masked-lm", "--text", "a [MASK] film")
    scores = [choice["score"] for choice in pipeline("a [MASK] film")]
    assert [choice["score"] for choice in result["masks"][0]] == pytest.approx(scores, rel=1e-5)


def test_tags_are_those_of_first_tokens(saved, predict):
    model, tokenizer = load(saved("token-classification")[0], "token-classification")
    best = model(**tokenizer("xyz was", return_tensors="pt")).logits[0].argmax(-1).tolist()
    tags = [model.config.id2label[best[position]] for position in (1, 4)]
    expected = [{"tokens": ["xyz", "was"], "tags": tags}]
    assert predict("token-classification", "--text", "xyz was") == expected


def test_the_answer_is_the_likeliest_span(saved, predict):
    model, tokenizer = load(saved("question-answering")[0], "question-answering")
    words = ["anna", "was", "in", "the", "city"]
    outputs = model(**tokenizer("who", " ".join(words), return_tensors="pt"))
    starts, ends = outputs.start_logits[0, 3:], outputs.end_logits[0, 3:]
    spans = [(first, last) for first in range(5) for last in range(first, 5)]
    first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]])
    (result,) = predict("question-answering", "--text", "who", "--text", " ".join(words))
    assert result["answer"] == " ".join(words[first : last + 1])


@pytest.mark.parametrize("name", ["causal-lm", "seq2seq"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_agrees_with_transformers(saved, predict, name, beams):
    model, tokenizer = load(saved(name)[0], name)
    inputs = tokenizer("the film", return_tensors="pt")
    (ids,) = model.generate(**inputs, max_new_tokens=6, num_beams=beams)
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    (result,) = predict(name, "--text", "the film", "--max-new-tokens", 6, "--beams", beams)
    assert result["text"] == (expected.removeprefix("the film") if name != "seq2seq" else expected)


def test_chat_goes_through_the_template(predict):
    as_text = predict("causal-lm", "--text", "<user>who<|endoftext|><assistant>")
    assert predict("causal-lm", "--chat", "who") == as_text


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("regression", ["--text", "a", "--beams", "2"], "--beams applies only to"),
        ("regression", ["--chat", "a"], "--chat applies only to"),
        ("regression", ["--input", "absent.csv"], "no such file"),
        ("question-answering", ["--text", "who"], "takes --text twice"),
        ("masked-lm", ["--text", "a film"], "write [MASK] where"),
        ("causal-lm", ["--text", "the city " * 40], "fewer than it has positions"),
        ("classification", ["--text", "a", "--set", "model.task=masked-lm"], "not trained for"),
    ],
)
def test_misuse_is_refused(saved, capsys, name, arguments, message):
    folder, _ = saved(name)
    assert main(["predict", str(folder / "job.toml"), str(folder), *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing
@pytest.mark.parametrize("name", ["classification", "question-answering", "causal-lm", "seq2seq"])
def test_onnx_runtime_gives_what_transformers_gives(saved, predict, name, tmp_path):
    folder, job = saved(name)
    onnx_file = starting.onnx_file(job, tmp_path)
    assert trained.evaluate(job, onnx_file) == pytest.approx(
        trained.evaluate(job, folder), rel=1e-4
    )
    if TASKS[name].generates:
        arguments = ("--text", "the film", "--max-new-tokens", 6)
        assert predict(name, *arguments, model=onnx_file) == predict(name, *arguments)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_model_stops_at_the_tokens_noted_beside_it(saved, tmp_path):
    folder, job = saved("causal-lm")
    for file in starting.onnx_file(job, tmp_path / "whole").parent.glob("model.*"):
        shutil.copy(file, tmp_path)
    tokenizer, rows = Tokenizer(job, folder / "model"), [{"input_ids": [5], "attention_mask": [1]}]

    def written():
        return OnnxEngine(tmp_path / "model.onnx", tokenizer).generate(rows, Decoding(6))[0]

    free = written()
    assert len(free) == 6
    transformers.GenerationConfig(eos_token_id=[free[0]]).save_pretrained(tmp_path)
    assert written() == free[:1]


def test_predictions_count_the_text_that_is_lost(saved, capsys):
    folder, _ = saved("regression")
    assert main(["predict", str(folder / "job.toml"), str(folder), "--text", "a ภาพ"]) == 0
    said = capsys.readouterr()
    assert "value" in json.loads(said.out)
    assert "1 row with text that the tokenizer reads as its unknown token" in said.err


def test_padding_does_not_spoil_answer_logits_that_cross_as_int8(saved):
    model, tokenizer = load(saved("question-answering")[0], "question-answering")
    inputs = tokenizer(
        ["who"] * 2, ["anna", "the city was good"], padding=True, return_tensors="pt"
    )
    logits = TASKS["question-answering"].logits(model, inputs)[0]
    step = logits.abs().max() / 127
    assert logits.softmax(-1)[:, inputs["attention_mask"][0] == 0].max() < 1e-9
    assert ((logits / step).round() * step - logits).abs().max() < 0.125
