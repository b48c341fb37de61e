"""Prepared data is its user's alone, and its manifest quotes no row."""

import shutil

from nebula import cache
from nebula.data.manifest import Manifest
from nebula.tasks import preparation

ROWS = [{"text": "a film", "label": label} for label in ["good", "bad"] * 5]


def is_private(path):
    return not path.stat().st_mode & 0o077


def test_only_the_user_may_read_prepared_data(job_for, tmp_path, monkeypatch):
    monkeypatch.setenv("NEBULA_CACHE_DIR", str(tmp_path / "cache"))
    (earlier := cache.root() / "data").mkdir(parents=True)
    earlier.chmod(0o755)
    records = [{"source": "a film", "target": "the city"}]
    job = job_for("seq2seq", records, records)
    for data in (preparation.prepare_cached(job), preparation.prepare(job, tmp_path / "out")):
        files = ("train.safetensors", "eval.safetensors", "eval.references.jsonl", "private.json")
        assert all(is_private(data.folder / name) for name in (".", *files))
    assert is_private(earlier)


def test_the_manifest_quotes_nothing_of_the_rows(prepared, tmp_path, capsys):
    path = tmp_path / "secret-file.csv"
    lines = [f"a film,{row['label']}\n" for row in ROWS * 9]
    lines += [f"{'secret ' * 40}\N{SNOWMAN},Secret diagnosis\n", "a,secret diagnosis\n"]
    path.write_text("secret column,label\n" + "".join(lines), encoding="utf-8")
    data = prepared("classification", path)
    assert data.label_names == ["bad", "good", "Secret diagnosis"] and not data.lacks_names
    assert "secret-file.csv:92" in capsys.readouterr().err

    text = (data.folder / "manifest.json").read_text(encoding="utf-8")
    assert not any(part in text.lower() for part in ("secret", "\N{SNOWMAN}", str(tmp_path)))
    shutil.copy(data.folder / "manifest.json", tmp_path)
    handed = Manifest.load(tmp_path)
    assert handed.label_names == ["bad", "good", "LABEL_2"] and handed.lacks_names


def test_names_that_the_job_lists_are_no_secret(prepared):
    data = prepared("classification", ROWS[:2], label_names=["bad", "good"])
    assert data.shared_label_names == ["bad", "good"]
