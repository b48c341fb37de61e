"""Measures what the codecs save, and what they cost in quality, on two one-thread clouds.

    NEBULA_DATA_DIR=... tools/dev bench link_codecs PART... --out DIR

speed   Bytes and step time of every codec, on the reference workload at 10 Mbit/s and 50 ms.
screen  Measured error and scores of every codec, after a short SST-2 run with one seed.
split   SST-2 with the low-rank split at block 3 and rank 8.

The model is cut in its middle and the data is shared. Only `speed` slows the link and needs a quiet
machine. Finished runs in DIR are not run again.
"""

import argparse
import json
import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tasks
import workloads

CODECS = (
    *("none", "fp16", "bf16", "int8", "int6", "int5", "int4", "int3", "int2"),
    *("topk(0.2)", "int8(topk(0.2))", "fp16(svd(0.6))", "int4(svd(0.6))"),
)
SCREEN = ("train.steps=30", "train.batch_size=16", "train.micro_batches=2", "data.buckets=2")
# A codec's first step touches fresh memory, and is not timed.
STEPS_PER_CODEC = 4

SECOND_CLOUD = """
[[cloud]]
name = "rented"
threads = 1

[[link]]
between = ["local", "rented"]
"""
JOB = """\
[model]
{model}

[data]
{data}
share_with = ["rented"]

[train]
{train}
checkpoint_every = 0

[[cloud]]
name = "local"
threads = 1
"""
MIDDLE_OF_BERT = ("partition.clouds=['local', 'rented']", "partition.cuts=['layer.3']")


@dataclass(frozen=True)
class Run:
    scores: dict[str, float]
    steps: list[dict[str, Any]]

    def error(self, direction: str) -> float:
        """The mean over the steps of the greatest relative error that a cloud recorded."""
        prefix = f"codec_error.{direction}"
        return statistics.mean(
            max((step[name] for name in step if name.startswith(prefix)), default=0)
            for step in self.steps
        )


def train(job: Path, name: str, *settings: str) -> Run:
    out = job.parent / "".join(letter if letter.isalnum() else "-" for letter in name)
    record = out.with_suffix(".json")
    if not record.exists():
        tasks.nebula("train", job, *(f"--set={setting}" for setting in settings), "--out", out)
        steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        scores = json.loads((out / "summary.json").read_text()).get("eval")
        record.write_text(json.dumps({"scores": scores, "steps": steps}))
    return Run(**json.loads(record.read_text()))


def using(forward: str, backward: str) -> tuple[str, str]:
    return f"link.0.forward={forward}", f"link.0.backward={backward}"


def write_job(folder: Path, **tables: dict[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        name: "\n".join(f"{key} = {json.dumps(value)}" for key, value in table.items())
        for name, table in tables.items()
    }
    (folder / "job.toml").write_text(JOB.format(**texts) + SECOND_CLOUD)
    return folder / "job.toml"


def sst2_job(arguments: argparse.Namespace) -> Path:
    files = {"train": "sst2/train.tsv", "eval": "sst2/dev.tsv"}
    data: dict[str, Any] = {split: str(arguments.data / file) for split, file in files.items()}
    return write_job(
        arguments.out / "sst2",
        model={"source": tasks.MINILM, "task": "classification"},
        data=data | {"text": ["sentence"], "label": "label", "max_length": 64, "buckets": 4},
        train={
            "steps": arguments.steps,
            "batch_size": 32,
            "micro_batches": 4,
            "learning_rate": 1e-4,
        },
    )


def speed(arguments: argparse.Namespace) -> None:
    """One run takes each codec in turn, as a phase."""
    folder = arguments.out / "speed"
    job = workloads.write_job(workloads.WORKLOADS["reference"], folder, 1, arguments.data)
    phases = [
        f'{{ from_step = {i * STEPS_PER_CODEC + 1}, forward = "{codec}", backward = "{codec}" }}'
        for i, codec in enumerate(CODECS)
    ]
    link = f'bandwidth = "10Mbit/s"\nrtt = "50ms"\nphases = [{", ".join(phases[1:])}]\n'
    job.write_text(job.read_text() + SECOND_CLOUD + link)
    settings = [f"train.steps={len(CODECS) * STEPS_PER_CODEC}", "train.micro_batches=16"]
    settings += ["train.checkpoint_every=0", "data.share_with=['rented']"]
    steps = train(job, "run", *settings, *MIDDLE_OF_BERT, *using(CODECS[0], CODECS[0])).steps
    workload = workloads.WORKLOADS["reference"]
    assert workload.config
    values = 2 * workload.rows * workload.tokens * workload.config["hidden_size"]
    for i, codec in enumerate(CODECS):
        own = steps[i * STEPS_PER_CODEC + 1 : (i + 1) * STEPS_PER_CODEC]
        sent, seconds = (
            statistics.median(s[key] for s in own) for key in ("wire_bytes", "seconds")
        )
        print(f"{codec:16} {sent / 1e6:5.2f} MB {8 * sent / values:5.2f} bits {seconds:5.2f} s")


def screen(arguments: argparse.Namespace) -> None:
    job = sst2_job(arguments)
    short = (*SCREEN, "train.learning_rate=2e-4", *MIDDLE_OF_BERT)
    for codec in CODECS:
        show(codec, train(job, f"screen {codec}", *short, *using(codec, codec)))


def split(arguments: argparse.Namespace) -> None:
    settings = ("model.low_rank_split={ block = 3, rank = 8 }", *using("int8", "int8"))
    show("block 3, rank 8", train(sst2_job(arguments), f"split for {arguments.steps}", *settings))


def show(label: str, run: Run) -> None:
    scores = (name for name in ("loss", "accuracy", "perplexity") if name in run.scores)
    sent = statistics.mean(step["wire_bytes"] for step in run.steps)
    print(
        f"{label:24} {sent / 1e3:5.0f} kB  error {run.error('forward'):.4f} forward,",
        f"{run.error('backward'):.4f} backward ",
        *(f" {name} {run.scores[name]:.4f}" for name in scores),
        flush=True,
    )


def main() -> None:
    parts = {part.__name__: part for part in (speed, screen, split)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts, metavar="PART")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--steps", type=int, default=120, help="of `split`")
    arguments = parser.parse_args()
    if not (data := os.environ.get("NEBULA_DATA_DIR")):
        parser.error("set NEBULA_DATA_DIR to a folder with sst2/")
    arguments.data = Path(data).resolve()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
