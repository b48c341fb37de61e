"""Text and prompts that go through no template have one start token and one end token."""

import pytest

from nebula.data.tokenizer import Tokenizer
from nebula.tasks import long_text
from text_tasks import random_records

END = "<|endoftext|>"
LONG = "the film was good in paris " * 8000


@pytest.fixture
def llama(model_with):
    return model_with(None, starts=True)


def test_only_completions_are_learned(model_with, prepare):
    records = [{"prompt": "who was", "completion": "anna"}, {"prompt": "a\n", "completion": "b"}]
    data = prepare(model_with("smollm2"), records)
    assert data.shown == [f"who was⟦ anna{END}⟧", f"a\n⟦b{END}⟧"]
    assert data.stops == {END}


@pytest.mark.parametrize("words", ["a film", "a film " * long_text.STRETCH], ids=["short", "long"])
def test_a_document_with_its_own_marks_gets_no_second_ones(words, llama, prepare):
    words = words[: long_text.STRETCH + 7].strip()
    texts = [words, f"<s>{words}{END}", f"\n<s>{words}{END}\n"]
    data = prepare(llama, [{"text": text} for text in texts])
    assert "".join(data.texts) == f"<s>{words}{END}" * 3


def test_a_prompt_with_its_own_marks_gets_no_second_ones(llama, prepare):
    records = [
        {"prompt": "who", "completion": "a"},
        {"prompt": "<s>who", "completion": f"a{END}\n"},
    ]
    assert prepare(llama, records).shown == [f"<s>who⟦ a{END}⟧"] * 2


def test_packing_loses_no_text(model_with, prepare, tmp_path):
    texts = [record["text"] for record in random_records("masked-lm", 300, seed=2)]
    (tmp_path / "book.txt").write_text("\n\n".join(texts))
    for file, expected in (
        ([{"text": text} for text in texts], "".join(text + END for text in texts)),
        (tmp_path / "book.txt", "\n\n".join(texts) + END),
    ):
        data = prepare(model_with(None), file, max_length=16)
        assert {len(data.tokenizer.encode(text)) for text in data.texts[:-1]} == {16}
        assert "".join(data.learned) == expected


def test_each_row_of_a_text_file_starts_and_each_file_ends(llama, prepare, tmp_path):
    books = {tmp_path / "a.txt": "the film was good\n" * 9, tmp_path / "b.txt": "in paris\n" * 9}
    for path, text in books.items():
        path.write_text(text)
    data = prepare(llama, *books, max_length=16)
    assert all(text.startswith("<s>") and not text.startswith("<s><s>") for text in data.texts)
    assert f"{END}<s>in" in "".join(data.texts)
    assert "".join(data.texts).replace("<s>", "") == "".join(text + END for text in books.values())


@pytest.fixture
def sizes(monkeypatch):
    """The length of each text that the tokenizer is given. Its memory grows with that."""
    sizes, tokens = [], Tokenizer.tokens

    def measured(self, texts, **options):
        sizes.extend(map(len, texts))
        return tokens(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "tokens", measured)
    return sizes


def test_a_long_line_is_never_tokenized_whole(model_with, prepare, tmp_path, sizes):
    (tmp_path / "line.txt").write_text(LONG)
    assert "".join(prepare(model_with(None), tmp_path / "line.txt").texts) == LONG + END
    assert max(sizes) <= long_text.STRETCH


@pytest.mark.parametrize("prompt", ["who", [{"role": "user", "content": "who"}]])
def test_of_a_long_reply_only_the_beginning_is_tokenized(prompt, model_with, prepare, sizes):
    long, short = (
        prepare(model_with("qwen3"), [{"prompt": prompt, "completion": text}], max_length=64)
        for text in (LONG, LONG[:1000])
    )
    assert long.shown == short.shown
    assert long.counts == {"truncated": 1}
    assert max(sizes) <= long_text.STRETCH
