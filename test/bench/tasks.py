"""Trains real models briefly on four tasks, on two clouds and in PyTorch, and compares scores.

    NEBULA_DATA_DIR=... tools/dev bench tasks --out DIR [CASE...]

Runs this short differ by several points from seed to seed. So both sides start from the same
weights and take the same batches without dropout, and what remains is Nebula's arithmetic, int8
on the link in both directions, and LoRA's random start. Finished sides in DIR are not run again.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nebula import job as jobs
from nebula.data.readers import read_table
from nebula.tasks.preparation import prepare_cached

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
JOB = """\
[model]
source = "{source}"
task = "{task}"
{model}

[data]
train = "train.jsonl"
eval = "eval.jsonl"
{data}

[train]
{train}
dropout = false
shuffle = false
checkpoint_every = 0

[[cloud]]
name = "home"
threads = 1

[[cloud]]
name = "rented"
threads = 1

[[link]]
between = ["home", "rented"]
forward = "int8"
backward = "int8"
"""

Record = dict[str, Any]


def records(path: Path) -> list[Record]:
    return [dict(record.fields) for record in read_table(path, None, set()).records]


def sample(count: int, population: Iterable[Record]) -> list[Record]:
    return random.Random(0).sample(list(population), count)


def xnli(data: Path) -> tuple[list[Record], list[Record]]:
    train, dev = (records(data / "xnli" / name) for name in ("train.en.tsv", "dev.en.tsv"))
    return sample(1600, (row for row in train if len(row["premise"]) < 120)), sample(1000, dev)


def squad(data: Path) -> tuple[list[Record], list[Record]]:
    train, dev = (
        [row for row in records(data / "squad" / name) if len(row["context"]) < 640]
        for name in ("train.json", "dev.json")
    )
    return sample(800, train), sample(400, dev)


def wikitext(data: Path) -> tuple[list[Record], list[Record]]:
    train, test = (records(data / "mono/wikitext-2" / name) for name in ("valid.txt", "test.txt"))
    return sample(200, train), sample(80, test)


def spanish_english(data: Path) -> tuple[list[Record], list[Record]]:
    train, dev = (records(data / "es-en" / name) for name in ("train.tsv", "dev.tsv"))
    return sample(800, train), sample(300, dev)


@dataclass(frozen=True)
class Case:
    source: str
    task: str
    rows: Callable[[Path], tuple[list[Record], list[Record]]]
    score: str
    data: str
    train: str
    model: str = ""

    def points(self, scores: dict[str, float]) -> float:
        return scores[self.score] * (1 if self.score in ("bleu", "perplexity") else 100)

    def gap(self, ours: float, theirs: float) -> float:
        """In points, or for perplexity in percent."""
        return 100 * (ours / theirs - 1) if self.score == "perplexity" else ours - theirs


CASES = {
    "pairs": Case(
        MINILM,
        "classification",
        xnli,
        "accuracy",
        data="max_length = 64",
        train="steps = 100\nbatch_size = 16\nlearning_rate = 1e-4\nwarmup_steps = 10",
    ),
    "squad": Case(
        MINILM,
        "question-answering",
        squad,
        "f1",
        data="max_length = 160",
        train="steps = 100\nbatch_size = 8\nlearning_rate = 2e-4\nwarmup_steps = 10",
    ),
    "lora": Case(
        "distilbert/distilgpt2",
        "causal-lm",
        wikitext,
        "perplexity",
        data="max_length = 128",
        train="steps = 36\nbatch_size = 4\nlearning_rate = 1e-3",
        model="lora = { rank = 8, alpha = 16 }",
    ),
    "translation": Case(
        "google/flan-t5-small",
        "seq2seq",
        spanish_english,
        "bleu",
        data='text = "es"\nlabel = "en"\nprefix = "Translate to English: "\nmax_length = 40',
        train="steps = 50\nbatch_size = 16\nlearning_rate = 3e-4",
    ),
}


def write_job(case: Case, data: Path, folder: Path) -> Path:
    """Writes the case's rows, a job, and the starting model with its freshly drawn head."""
    import pytorch_training

    path = folder / "job.toml"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in zip(("train", "eval"), case.rows(data), strict=True):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    hub_job = folder / "hub.toml"
    hub_job.write_text(JOB.format(**vars(case)))
    job = jobs.load(hub_job)
    model = pytorch_training.load_model(job, prepare_cached(job))
    pytorch_training.save_model(job, model, folder / "start")
    path.write_text(JOB.format(**vars(case) | {"source": "./start"}))
    return path


def nebula(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", "nebula", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def rescored(job: Path, out: Path) -> dict[str, float]:
    """The scores that transformers gives the model in `out`."""
    path = out / "rescored.json"
    if not path.exists():
        path.write_text(nebula("eval", job, out, "--json"))
    return json.loads(path.read_text())


def in_pytorch(job: Path) -> dict[str, float]:
    import pytorch_training

    out = job.parent / "pytorch"
    if not (out / "losses.json").exists():
        losses = pytorch_training.train(jobs.load(job), out / "model")
        (out / "losses.json").write_text(json.dumps(losses))
    return rescored(job, out)


def in_nebula(job: Path) -> tuple[dict[str, float], dict[str, float]]:
    out = job.parent / "nebula"
    if not (out / "rescored.json").exists():
        nebula("train", job, "--out", out)
    return json.loads((out / "summary.json").read_text())["eval"], rescored(job, out)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--pytorch-only", action="store_true", help="leave Nebula's side for later")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    if not (data := os.environ.get("NEBULA_DATA_DIR")):
        parser.error("set NEBULA_DATA_DIR to a folder with xnli/, squad/, es-en/ and mono/")

    passed = True
    for name in arguments.cases or CASES:
        case = CASES[name]
        job = write_job(case, Path(data), arguments.out / name)
        theirs = case.points(in_pytorch(job))
        line = f"{name}: {case.score} {theirs:.2f} in PyTorch"
        if not arguments.pytorch_only:
            ours, again = map(case.points, in_nebula(job))
            gap = case.gap(ours, theirs)
            passed &= abs(gap) <= 2 and abs(case.gap(ours, again)) <= 0.01
            line += f", {ours:.2f} in Nebula ({gap:+.2f}), {again:.2f} rescored by transformers"
        print(line, flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
