"""`nebula predict` gives a model what training gave it, and stops where a reply ends."""

from dataclasses import replace
from pathlib import Path

import pytest

from nebula.data.columns import Row, RowReader
from nebula.data.records import Cell, Place
from nebula.data.tokenizer import Tokenizer
from nebula.tasks import TASKS
from nebula.tasks.task import Decoding, Setup
from text_tasks import make_job, write_records

TASK = TASKS["causal-lm"]
ASK, ANSWER = {"role": "user", "content": "who"}, {"role": "assistant", "content": "anna"}


class Parrot:
    """A model that notes its prompt, and writes a given text."""

    def __init__(self, tokenizer, text):
        self._tokenizer, self._text = tokenizer, text

    def generate(self, rows, decoding):
        self.prompt = self._tokenizer.decode(rows[0]["input_ids"])
        return [self._tokenizer.encode(self._text, add_special_tokens=False)]


def ask(folder, data, row, written=""):
    job = make_job(folder, "causal-lm", Path("absent.jsonl"))
    if isinstance(row, Path):
        (row,) = RowReader(job, TASK.usual_columns, labelled=False).rows([row])
    setup = replace(Setup(job, Tokenizer(job, folder), 512), facts=dict(data.facts))
    model = Parrot(data.tokenizer, written)
    (result,) = TASK.predict([row], model, setup, Decoding())
    return model.prompt, result["text"]


def given(value):
    place = Place(Path("--text"), 1)
    return Row(place, (Cell(place, "text", value),), Cell(place, "", None))


@pytest.mark.parametrize("template", ["llama3_2", "qwen3_5_think", None])
@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "who", "input": "a film", "output": "anna"},
        {"prompt": "<s>who", "context": "a film", "completion": "anna"},
        {"system": "S", "history": [["a", "b"]], "instruction": "who", "output": "anna"},
    ],
)
def test_a_row_is_asked_as_it_was_trained(template, record, model_with, prepare, tmp_path):
    folder = model_with(template, starts=True)
    data = prepare(folder, [record])
    prompt, _ = ask(folder, data, write_records(tmp_path / "new.jsonl", [record]))
    assert prompt == data.turns[-1][0]


@pytest.mark.parametrize("value", ["who", [ASK], [ASK, ANSWER]])
def test_text_and_chat_are_asked_alike_after_a_job_of_both(value, model_with, prepare):
    folder = model_with("llama3_2")
    data = prepare(folder, [{"messages": [ASK, ANSWER]}], [{"prompt": "a", "completion": "b"}])
    assert ask(folder, data, given(value))[0] == data.turns[0][0]


@pytest.mark.parametrize(
    ("template", "record"),
    [
        ("qwen3_5_nothink", {"messages": [ASK, {**ANSWER, "reasoning_content": "hm"}]}),
        ("glm4_7", {"messages": [ASK, ANSWER]}),
        ("qwen3", {"messages": [ASK, ANSWER], "chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_chat_is_asked_in_the_thinking_mode_of_training(template, record, model_with, prepare):
    data = prepare(model_with(template), [record])
    default = data.tokenizer.apply_chat_template([ASK], tokenize=False, add_generation_prompt=True)
    assert ask(model_with(template), data, given([ASK]))[0] == data.turns[0][0] != default


@pytest.mark.parametrize("marks", [True, False])
def test_a_reply_ends_at_its_closing_mark(marks, model_with, prepare):
    folder = model_with("qwen2_5", marks=marks)
    data = prepare(folder, [{"messages": [ASK, ANSWER]}])
    assert ask(folder, data, given([ASK]), "anna<|im_end|>\nparis")[1] == "anna"
