"""A text that is tokenized in stretches has the tokens of the whole."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from nebula.data.classes import Classes
from nebula.data.columns import Row
from nebula.data.records import Cell, Place
from nebula.data.tokenizer import Tokenizer, tokenizer_folder
from nebula.tasks import TASKS, long_text
from nebula.tasks.task import Setup
from text_tasks import WORDS, make_job


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(long_text, "STRETCH", 1000)
    monkeypatch.setattr(long_text, "_MARGIN", 150)


def setup_of(folder, max_length=16, task="masked-lm"):
    job = make_job(folder, task, Path("text.txt"))
    return Setup(job, Tokenizer(job, folder), max_length)


def ids_of(pieces, tokenizer):
    return [token for token, _ in long_text.tokens_of(pieces, tokenizer)]


def random_pieces(seed):
    draw = random.Random(seed)
    odd = ["жук", "猫猫", "👩‍💻", "e\u0301", "\n\n", "   ", "1234567", "the" * 25, "<|endoftext|>"]
    text = "".join(draw.choice(WORDS * 2 + odd) + draw.choice(["", " ", " "]) for _ in range(2000))
    cuts = sorted(draw.sample(range(len(text)), 5))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_stretches_give_the_tokens_of_the_whole_text(description, family):
    tokenizer = setup_of(description(family)).tokenizer
    runs = [["film" * 1500], ["a" + " " * 3000 + "a"], ["猫" * 3000]] if family == "gpt2" else []
    for pieces in [*map(random_pieces, range(5)), *runs]:
        assert ids_of(pieces, tokenizer) == tokenizer.hf.encode(
            "".join(pieces), add_special_tokens=False
        )


@pytest.mark.soak
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-bert/bert-base-multilingual-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_so_they_do_with_published_tokenizers(name):
    job = make_job(name, "masked-lm", Path("text.txt"))
    tokenizer = Tokenizer(job, tokenizer_folder(job))
    for pieces in [*map(random_pieces, range(20)), ["1234567890" * 9 + " "] * 99, ["猫の" * 3000]]:
        whole = tokenizer.hf.encode("".join(pieces), add_special_tokens=False)
        assert ids_of(pieces, tokenizer) == whole


def test_a_line_in_pieces_gives_the_tokenizers_own_windows(description):
    setup = setup_of(description("bert"))
    lines = [["a film\n"], random_pieces(0), ["the city"]]
    places = [Place(Path("text.txt"), number) for number in (1, 2, 3)]
    rows = [
        Row(place, (Cell(place, "text", piece),), Cell(place, "", None), prose=True)
        for place, pieces in zip(places, lines, strict=True)
        for piece in pieces
    ]
    whole = setup.tokenizer.tokens(["".join(pieces) for pieces in lines])
    expected = [window.inputs for tokens in whole for window in tokens.windows(0, 16)]
    assert [inputs for _, inputs in long_text.windows(rows, setup)] == expected
    assert setup.tally.counts() == {"windowed": 1}


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("task", ["question-answering", "token-classification"])
def test_a_long_cell_gives_the_rows_that_it_would_whole(task, family, description, monkeypatch):
    setup = replace(setup_of(description(family), 32, task), classes=Classes(WORDS))
    words, place = random.Random(0).choices(WORDS, k=900), Place(Path("rows.jsonl"), 1)
    passage = " ".join([*words[:700], "nebula", *words[700:]])
    *texts, label = ("who", passage, "nebula") if task == "question-answering" else (words, words)
    row = Row(place, tuple(Cell(place, "text", t) for t in texts), Cell(place, "label", label))
    sizes, tokens = [], setup.tokenizer.tokens

    def measured(*columns, **options):
        sizes.extend(len(text) for column in columns for text in column)
        return tokens(*columns, **options)

    monkeypatch.setattr(setup.tokenizer, "tokens", measured)
    streamed = list(TASKS[task].encode([row], setup))
    assert max(sizes) <= long_text.STRETCH
    monkeypatch.setattr(long_text, "STRETCH", 10**6)
    assert streamed == list(TASKS[task].encode([row], setup))
