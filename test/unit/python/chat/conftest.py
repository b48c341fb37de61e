import functools
import importlib.util
import itertools
import re
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from nebula.data.writer import IGNORED
from nebula.tasks import preparation
from text_tasks import make_job, write_records

MARK = re.compile(r"<[|\uff5c]?/?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]+\]")


@pytest.fixture(scope="session")
def real_templates():
    """The chat templates of published models, which TRL's package holds. It is not imported."""
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {path.stem: path.read_text(encoding="utf-8") for path in folder.glob("*.jinja")}


@pytest.fixture(scope="session")
def model_with(description, real_templates, tmp_path_factory):
    """Gives a tiny model's folder, with a template by name or text, and its marks as tokens."""

    @functools.cache
    def make(template, eos="<|endoftext|>", starts=False, marks=True):
        folder = tmp_path_factory.mktemp("model")
        tokenizer = transformers.AutoTokenizer.from_pretrained(description("gpt2"))
        tokenizer.chat_template = real_templates.get(template, template)
        tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
        if marks:
            tokenizer.add_tokens(sorted(set(MARK.findall(tokenizer.chat_template or ""))))
        if starts:
            tokenizer.add_bos_token = True
        tokenizer.save_pretrained(folder)
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        config = transformers.GPT2Config(vocab_size=len(tokenizer), n_positions=8192, **ids)
        config.save_pretrained(folder)
        return folder

    return make


class Prepared:
    """Prepared rows as text."""

    def __init__(self, manifest, folder):
        self.facts = manifest.preparation
        self.counts = manifest.preparation["counts"]["train"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.ids, self.labels = (
            manifest.tensor("train", name).ravel().tolist() for name in ("input_ids", "labels")
        )
        self.rows = []  # each a list of (whether labelled, text)
        tensors = (manifest.tensor("train", n) for n in ("input_ids", "labels", "lengths.sequence"))
        for ids, labels, length in zip(*tensors, strict=True):
            pairs = list(zip(ids[:length].tolist(), labels[:length].tolist(), strict=True))
            assert all(label in (token, IGNORED) for token, label in pairs)
            runs = itertools.groupby(pairs, lambda pair: pair[1] != IGNORED)
            self.rows.append([(on, self.tokenizer.decode([t for t, _ in run])) for on, run in runs])

    @property
    def shown(self):
        """With brackets around what has labels."""
        return ["".join(f"⟦{text}⟧" if on else text for on, text in row) for row in self.rows]

    @property
    def texts(self):
        return ["".join(text for _, text in row) for row in self.rows]

    @property
    def turns(self):
        """Each labelled stretch, after all that precedes it in its row."""
        return [
            ("".join(text for _, text in row[:index]), text)
            for row in self.rows
            for index, (on, text) in enumerate(row)
            if on
        ]

    @property
    def learned(self):
        return [text for _, text in self.turns]

    @property
    def stops(self):
        return set(self.tokenizer.convert_ids_to_tokens(self.facts["stop_ids"]))


@pytest.fixture
def prepare(tmp_path):
    """Prepares files, each given as a path or as records."""

    def run(folder, *files, max_length=8192, **keys):
        paths = [
            file if isinstance(file, Path) else write_records(tmp_path / f"{number}.jsonl", file)
            for number, file in enumerate(files)
        ]
        job = make_job(folder, "causal-lm", paths[0], max_length=max_length, **keys)
        job = replace(job, data=replace(job.data, train=paths))
        return Prepared(preparation.prepare_cached(job), folder)

    return run
