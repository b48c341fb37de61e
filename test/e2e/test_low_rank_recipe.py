"""The command of examples/low-rank-split, on a tiny BERT and made-up data."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import text_tasks
from harness import TIMEOUT_SECONDS, losses, read_lines, settings, wait_until
from nebula.tasks import TASKS

LAUNCHER = Path(__file__).parents[1] / "bench/recipe.py"
WIDTH, RANK = 16, 2


def write_table(file, records):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [records[0].keys(), *(record.values() for record in records)]
    file.write_text("".join("\t".join(row) + "\n" for row in rows))


@pytest.fixture
def command(tmp_path):
    model = text_tasks.write_description("bert", tmp_path / "model")
    text_tasks.write_model(model, TASKS["classification"])
    data = tmp_path / "data"
    for seed, split in enumerate(["train", "dev"]):
        pairs = text_tasks.random_records("classification", 40, seed)
        write_table(data / f"xnli/{split}.en.tsv", pairs)
        texts = [{"sentence": pair["premise"], "label": pair["label"]} for pair in pairs]
        write_table(data / f"sst2/{split}.tsv", texts)
        (data / "squad").mkdir(exist_ok=True)
        questions = text_tasks.random_records("question-answering", 20, seed)
        (data / f"squad/{split}.json").write_text(json.dumps(questions))
    tiny = {
        "model.source": model,
        "model.freeze": "",
        "data.max_length": 32,
        "data.buckets": 1,
        "train.steps": 3,
    }
    folders = ["--data", data, "--out", tmp_path / "out"]
    return [
        sys.executable,
        LAUNCHER,
        "low-rank-split",
        *folders,
        f"--ranks={RANK}",
        *settings(tiny),
    ]


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_the_table_holds_the_runs_scores_and_they_are_kept(command, tmp_path):
    out = tmp_path / "out"
    first = run(*command, "--parts=ranks")

    assert first.stdout.strip() == (out / "results.md").read_text().strip()
    for label, name in (("Unsplit", "unsplit"), (f"Rank {RANK}", f"block1-rank{RANK}")):
        (folder,) = out.glob(f"sst2-{name}-*")
        _, scores = read_lines(folder / "eval.jsonl")
        row = f"| {label} | {100 * scores['accuracy']:.1f} | {scores['loss']:.3f} |"
        assert row in first.stdout
    assert not list(out.rglob("weights.safetensors"))

    again = run(*command, "--parts=ranks")
    assert again.stdout == first.stdout
    assert "==" not in again.stderr


def test_missing_data_is_named(tmp_path):
    result = run(sys.executable, LAUNCHER, "low-rank-split", "--data", tmp_path, status=2)
    assert f"{tmp_path}/sst2/train.tsv is missing" in result.stderr


@pytest.mark.soak
def test_every_part(command, tmp_path):
    tables = run(*command).stdout
    assert tables.count("## ") == 5
    assert f"| Unsplit | {4 * WIDTH} |" in tables
    assert f"| Rank {RANK} | {4 * RANK} (1/{WIDTH / RANK:.1f}) |" in tables
    assert ElementTree.parse(tmp_path / "out/results.svg").getroot().tag.endswith("svg")


@pytest.mark.soak
def test_ctrl_c_saves_and_the_same_command_resumes(command, tmp_path):
    out, steps = tmp_path / "out", 200
    command += ["--parts=ranks", *settings({"train.steps": steps, "link.0.rtt": "20ms"})]
    with subprocess.Popen(command, process_group=0) as process:
        wait_until(lambda: any(map(read_lines, out.glob("*/metrics.jsonl"))))
        os.killpg(process.pid, signal.SIGINT)
    assert process.returncode == 75

    assert "Resuming after step" in run(*command).stderr
    assert [len(losses(folder)) for folder in out.glob("sst2-*")] == [steps, steps]
