"""Measures replicas inside a cloud, and data parallelism between clouds.

  tools/dev bench clusters replicas
  tools/dev bench clusters sst2 --out runs/sst2-data

`replicas` runs the reference workload with one replica and with two, each of one thread, in turn.
`sst2` deals SST-2's rows out to two clouds, and compares accuracy and traffic with one process.
It needs NEBULA_DATA_DIR. Finished runs under --out are reused.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from workloads import WARMUP_STEPS, WORKLOADS, write_job

SST2_JOB = """
model = {{ source = "sentence-transformers/all-MiniLM-L6-v2", task = "classification" }}
data = [{data}]
cloud = [{clouds}]
link = [{links}]
train = {{ steps = {steps}, batch_size = 32, learning_rate = 1e-4, checkpoint_every = 0 }}
"""


def run(*command: Any) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")


def summary_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "summary.json").read_text())


def time_replicas(out: Path, steps: int, rounds: int) -> None:
    job = write_job(replace(WORKLOADS["reference"], timed_steps=steps), out, 1, Path())
    launchers = {
        1: [],
        2: ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
    }
    seconds: dict[int, list[float]] = {count: [] for count in launchers}
    for count in launchers:
        bundles = out / f"bundles-{count}"
        run("nebula", "compile", job, f"--set=cloud.local.replicas={count}", "--out", bundles)
    for _ in range(rounds):
        for count, launcher in launchers.items():
            folder = out / f"run-{count}"
            shutil.rmtree(folder, ignore_errors=True)
            run(*launcher, "neb-run", out / f"bundles-{count}/local", "--out", folder)
            lines = (folder / "metrics.jsonl").read_text().splitlines()[WARMUP_STEPS:]
            seconds[count] += [json.loads(line)["seconds"] for line in lines]

    print("| Replicas | Median step | Throughput | Optimizer state of each | Peak memory of each |")
    for count, times in seconds.items():
        step, ranks = statistics.median(times), summary_of(out / f"run-{count}")["ranks"]["local"]
        state, peak = (
            max(rank[key] for rank in ranks) / 2**20
            for key in ("optimizer_state_bytes", "peak_memory_bytes")
        )
        gain = statistics.median(seconds[1]) / step
        print(f"| {count} | {step:.3f} s | {gain:.2f} | {state:.1f} MiB | {peak:.0f} MiB |")


def write_sst2_job(out: Path, owners: list[str], steps: int) -> Path:
    source = Path(os.environ["NEBULA_DATA_DIR"], "sst2").resolve()
    header, *rows = (source / "train.tsv").read_text().splitlines(keepends=True)
    tables = []
    for index, owner in enumerate(owners):
        (out / f"{owner}.tsv").write_text("".join([header, *rows[index :: len(owners)]]))
        keys = {"name": owner, "cloud": owner, "train": f"{owner}.tsv", "max_length": 64}
        keys |= {"eval": str(source / "dev.tsv")} if index == 0 else {}
        tables.append("{" + ", ".join(f"{key} = {json.dumps(keys[key])}" for key in keys) + "}")
    job = out / f"{owners[0]}.toml"
    job.write_text(
        SST2_JOB.format(
            data=", ".join(tables),
            clouds=", ".join(f'{{ name = "{owner}", threads = 1 }}' for owner in owners),
            links=f"{{ between = {json.dumps(owners)} }}" if len(owners) > 1 else "",
            steps=steps,
        )
    )
    return job


def train_sst2(out: Path, steps: int, variants: list[str]) -> None:
    print("| Run | Accuracy | Loss | Traffic a step |")
    for variant in variants:
        period, _, codec = variant.partition(":")
        job = write_sst2_job(out, ["east", "west"] if codec else ["alone"], steps)
        values = ["train.strategy=data", f"train.sync_every={period}", f"link.0.backward={codec}"]
        folder = out / f"{variant.replace(':', '-')}-{steps}"
        run("nebula", "train", job, "--out", folder, *(f"--set={v}" for v in values if codec))
        summary = summary_of(folder)
        scores, traffic = summary["eval"], summary["wire_bytes_per_step"] / 1e6
        print(f"| {variant} | {scores['accuracy']:.2%} | {scores['loss']:.4f} | {traffic:.2f} MB |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["replicas", "sst2"])
    parser.add_argument("--out", type=Path, help="keeps the runs")
    parser.add_argument("--steps", type=int, help="(default: 6 timed ones, or 300 of SST-2)")
    parser.add_argument("--rounds", type=int, default=3, help="of `replicas`")
    parser.add_argument(
        "--runs",
        nargs="+",
        default=["alone", "1:none", "50:none", "50:int8"],
        help="of `sst2`: alone, or SYNC_EVERY:CODEC",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        if arguments.what == "replicas":
            time_replicas(out, arguments.steps or 6, arguments.rounds)
        else:
            train_sst2(out, arguments.steps or 300, arguments.runs)


if __name__ == "__main__":
    main()
