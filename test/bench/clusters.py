"""Measures replicas inside a cloud, and data parallelism between clouds.

  tools/dev bench clusters replicas
  tools/dev bench clusters sst2 --out runs/sst2-data

`replicas` runs the reference workload with one replica and with two, each of one thread, in turn.
`sst2` deals SST-2's rows out to two clouds, and compares the accuracy and traffic of ways to sync.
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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nebula.job import Cloud
from nebula.training import mpirun
from workloads import WARMUP_STEPS, WORKLOADS, write_job

SST2_JOB = """
model = {{ source = {model}, task = "classification" }}
data = [{data}]
cloud = [{clouds}]
link = [{links}]
train = {{ steps = {steps}, batch_size = 32, learning_rate = {rate}, checkpoint_every = 0 }}
"""
# What the parts of a run's name set, as in 50:int8:0.7:0.9.
VARIANT_KEYS = [
    "train.sync_every",
    "link.0.backward",
    "train.outer_learning_rate",
    "train.outer_momentum",
]


def run(*command: Any) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")


def summary_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "summary.json").read_text())


def timed_steps(launcher: list[str], bundles: Path, folder: Path) -> list[float]:
    shutil.rmtree(folder, ignore_errors=True)
    run(*launcher, "neb-run", bundles / "local", "--out", folder)
    shutil.rmtree(folder / "checkpoints")
    lines = (folder / "metrics.jsonl").read_text().splitlines()[WARMUP_STEPS:]
    return [json.loads(line)["seconds"] for line in lines]


def time_replicas(out: Path, steps: int, rounds: int) -> None:
    job = write_job(replace(WORKLOADS["reference"], timed_steps=steps), out, 1, Path())
    launchers = {1: [], 2: mpirun.command(Cloud("local", replicas=2))}
    seconds: dict[int, list[float]] = {count: [] for count in launchers}
    unrelated: list[float] = []
    for count in launchers:
        bundles = out / f"bundles-{count}"
        run("nebula", "compile", job, f"--set=cloud.local.replicas={count}", "--out", bundles)
    for number in range(1, rounds + 1):
        for count, launcher in launchers.items():
            seconds[count] += timed_steps(launcher, out / f"bundles-{count}", out / f"run-{count}")
        # What the second core is worth when nothing has to be exchanged.
        with ThreadPoolExecutor(2) as pool:
            pair = pool.map(partial(timed_steps, [], out / "bundles-1"), [out / "a", out / "b"])
            unrelated += map(max, *pair)
        one, two = (statistics.median(times[-steps:]) for times in seconds.values())
        print(f"Round {number}: {one:.3f} s against {two:.3f} s, {one / two:.2f} times", flush=True)

    print("| Replicas | Seconds a step | Throughput | Optimizer state, MiB | Peak memory, MiB |")
    for count, times in seconds.items():
        step, ranks = statistics.median(times), summary_of(out / f"run-{count}")["ranks"]["local"]
        state, peak = (
            " and ".join(f"{rank[key] / 2**20:.0f}" for rank in ranks)
            for key in ("optimizer_state_bytes", "peak_memory_bytes")
        )
        gain = statistics.median(seconds[1]) / step
        print(f"| {count} | {step:.2f} | {gain:.2f} | {state} | {peak} |")
    ceiling = 2 * statistics.median(seconds[1]) / statistics.median(unrelated)
    print(f"Two unrelated runs side by side have {ceiling:.2f} times the throughput of one.")


def write_sst2_job(out: Path, owners: list[str], options: argparse.Namespace) -> Path:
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
            model=json.dumps(options.model),
            steps=options.steps or 300,
            rate=options.learning_rate,
        )
    )
    return job


def train_sst2(out: Path, options: argparse.Namespace) -> None:
    print("| Run | Accuracy | By seed | Evaluation loss | MB a step |")
    for variant in options.runs:
        is_alone = variant == "alone"
        job = write_sst2_job(out, ["alone"] if is_alone else ["east", "west"], options)
        parts = zip(["train.strategy", *VARIANT_KEYS], ["data", *variant.split(":")], strict=False)
        values = [] if is_alone else [f"--set={key}={value}" for key, value in parts]
        summaries = []
        for seed in range(options.seeds):
            folder = out / f"{variant.replace(':', '-')}-seed-{seed}"
            run("nebula", "train", job, "--out", folder, f"--set=train.seed={seed}", *values)
            summaries.append(summary_of(folder))
        accuracies = [100 * summary["eval"]["accuracy"] for summary in summaries]
        cells = [
            variant,
            f"{statistics.fmean(accuracies):.2f}",
            ", ".join(f"{accuracy:.2f}" for accuracy in accuracies),
            f"{statistics.fmean(summary['eval']['loss'] for summary in summaries):.4f}",
            f"{summaries[0]['wire_bytes_per_step'] / 1e6:.3g}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["replicas", "sst2"])
    parser.add_argument("--out", type=Path, help="keeps the runs")
    parser.add_argument("--steps", type=int, help="(default: 6 timed ones, or 300 of SST-2)")
    parser.add_argument("--rounds", type=int, default=3, help="of `replicas`")
    sst2 = parser.add_argument_group("options of `sst2`; give each setting its own --out")
    sst2.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    sst2.add_argument("--learning-rate", type=float, default=1e-4)
    sst2.add_argument("--seeds", type=int, default=1, help="how many")
    sst2.add_argument(
        "--runs",
        nargs="+",
        default=["1:none", "50:none"],
        help="alone, or SYNC_EVERY:CODEC[:OUTER_LEARNING_RATE:OUTER_MOMENTUM]",
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        if arguments.what == "replicas":
            time_replicas(out, arguments.steps or 6, arguments.rounds)
        else:
            train_sst2(out, arguments)


if __name__ == "__main__":
    main()
