"""Times training steps in Nebula and in PyTorch, on one cloud.

Both sides take the same cores, model, batches, optimizer, clipping and dropout, in fp32. They run
in turn, and each figure is the median over the rounds of a round's mean step. The peer is the
faster of eager PyTorch and torch.compile. With LoRA, Nebula also runs in int8.

  tools/dev bench reference
  tools/dev bench reference sst2 bert-base distilgpt2 smollm2-lora --peer eager
  tools/dev bench reference --peer none --threads 1 --set train.micro_batches=32
  tools/dev bench reference reference smollm2-lora --bf16
  tools/dev bench reference long-rows windows start-up

`long-rows` gives Nebula's peak memory from 512 to 4,096 tokens. `windows` gives its time and memory
with a sliding window, from 2,048 to 32,768. `start-up` gives the time from BERT-Base's ONNX file to
the first step, and to the next one after a stop.
"""

import argparse
import contextlib
import ctypes
import ctypes.util
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from workloads import WARMUP_STEPS, WORKLOADS, long_rows, windowed, write_job

MEBIBYTE = 1 << 20
PEERS = {"both": ["eager", "compiled"], "eager": ["eager"], "compiled": ["compiled"], "none": []}
IN_INTEGERS = ["--set=model.quantize=int8", "--set=train.precision=int8"]
# The arithmetic of an op in a profile, for each unit of the product of the sizes in its name.
FLOPS = {
    "matmul": 2,
    "integer_matmul": 2,
    "attention": 4,
    "attention_grad": 10,
    "causal_attention": 2,
    "causal_attention_grad": 5,
}


@dataclass(frozen=True)
class Round:
    seconds: list[float]  # Of the timed steps.
    memory: int

    @property
    def step(self) -> float:
        return statistics.mean(self.seconds)


def run_quietly(*command: Any) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")


def read_metrics(run: Path) -> list[dict[str, Any]]:
    file = run / "metrics.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


class Nebula:
    def __init__(self, job: Path, settings: list[str], name: str = "") -> None:
        self.bundles, self.run = job.parent / f"bundles{name}", job.parent / f"run{name}"
        shutil.rmtree(self.bundles, ignore_errors=True)
        run_quietly("nebula", "compile", job, *settings, "--out", self.bundles)

    def __call__(self, *options: str) -> Round:
        shutil.rmtree(self.run, ignore_errors=True)
        run_quietly("neb-run", self.bundles / "local", "--out", self.run, *options)
        shutil.rmtree(self.run / "checkpoints")
        memory = json.loads((self.run / "summary.json").read_text())["peak_memory_bytes"]["local"]
        return Round([line["seconds"] for line in read_metrics(self.run)[WARMUP_STEPS:]], memory)

    def flops_per_step(self) -> float:
        """Counts the matrix products that a profiled run really made."""
        steps, total = WARMUP_STEPS + len(self("--profile").seconds), 0
        for event in json.loads((self.run / "trace.json").read_text())["traceEvents"]:
            name, _, sizes = event["name"].partition(" ")
            if name in FLOPS:
                total += FLOPS[name] * math.prod(map(int, sizes.split("x")))
        return total / steps


class PyTorch:
    """One process for all rounds, so it warms up once. torch.compile must see every length then."""

    def __init__(self, job: Path, mode: str, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, Path(__file__).with_name("pytorch_peer.py"), job, mode]
        pipe = subprocess.PIPE
        self.peer = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        )
        self.start(first_step=0)

    def start(self, first_step: int) -> None:
        print(first_step, file=self.peer.stdin, flush=True)

    def finish(self) -> Round:
        assert self.peer.stdout
        return Round(**json.loads(self.peer.stdout.readline() or sys.exit("PyTorch failed")))

    def __call__(self) -> Round:
        self.start(WARMUP_STEPS)
        return self.finish()


def onednn_peak(in_integers: bool) -> float:
    """The most operations a second of oneDNN's product of large square matrices, of floats or of
    bytes, on this process's cores."""
    side, best = 2048, math.inf
    library = ctypes.CDLL(ctypes.util.find_library("dnnl"))
    a, b, c = (np.ones((side, side), np.float32).ctypes for _ in range(3))
    size, real, plain = ctypes.c_int64(side), ctypes.c_float, ctypes.c_char(b"N")
    shape, offset = (size, size, size, real(1)), ctypes.byref(ctypes.c_int32(0))
    for _ in range(4):
        start = time.perf_counter()
        if in_integers:
            factors = (a, size, 0, b, size, 0, real(0), c, size, offset)
            library.dnnl_gemm_u8s8s32(plain, plain, ctypes.c_char(b"F"), *shape, *factors)
        else:
            library.dnnl_sgemm(plain, plain, *shape, a, size, b, size, real(0), c, size)
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def compare(name: str, job: Path, arguments: argparse.Namespace) -> None:
    ours = {"Nebula": Nebula(job, arguments.settings)}
    if WORKLOADS[name].lora and not arguments.bf16:
        ours["Nebula, int8"] = Nebula(job, [*IN_INTEGERS, *arguments.settings], "-int8")
    counts_arithmetic = name == "reference" or WORKLOADS[name].lora or arguments.profile
    counts_arithmetic &= not arguments.bf16  # oneDNN has no plain call to take that peak with.
    with contextlib.ExitStack() as stack:
        peers = {f"PyTorch, {mode}": PyTorch(job, mode, stack) for mode in PEERS[arguments.peer]}
        for warming in peers.values():
            warming.finish()
        sides: dict[str, Callable[[], Round]] = {**ours, **peers}
        rounds, peaks = [], []
        for _ in range(arguments.rounds):
            # Beside Nebula's turn, since a shared host's speed drifts.
            peaks.append({side: onednn_peak("int8" in side) for side in ours if counts_arithmetic})
            rounds.append({side: run() for side, run in sides.items()})
            print(f"{name}, round {len(rounds)}: {rounds[-1]}", file=sys.stderr, flush=True)

    steps = {side: statistics.median(each[side].step for each in rounds) for side in sides}
    memory = {side: max(each[side].memory for each in rounds) for side in sides}
    print(name)
    for side in sides:
        each = " ".join(f"{times[side].step:.3f}" for times in rounds)
        print(f"  {side:18} {steps[side]:7.3f} s a step {memory[side] // MEBIBYTE:7} MiB  ({each})")
    flops = list(ours.values())[-1].flops_per_step() if counts_arithmetic else 0
    for side in ours:
        if peer := min(peers, key=steps.__getitem__, default=None):
            print(
                f"  {side}: {steps[peer] / steps[side]:.2f} times PyTorch's throughput, in "
                f"{memory[side] / memory[peer]:.0%} of its memory"
            )
        if counts_arithmetic:
            speed, peak = flops / steps[side], statistics.median(each[side] for each in peaks)
            print(
                f"  {side}: {speed / 1e9:.0f} billion operations a second, {speed / peak:.0%} of "
                f"oneDNN's peak of {peak / 1e9:.0f}"
            )
    sys.stdout.flush()


def seconds_to_next_step(job: Path, out: Path) -> float:
    """Starts `nebula train`, and stops it once it has logged a step."""
    known, start = len(read_metrics(out)), time.perf_counter()
    command = ["nebula", "train", job, "--set", "train.steps=1000", "--out", out]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as train:
        while len(lines := read_metrics(out)) <= known:
            if train.poll() is not None:
                sys.exit(f"nebula train failed on {job}")
            time.sleep(0.02)
        elapsed = time.perf_counter() - start
        train.send_signal(signal.SIGINT)
    return elapsed - lines[known]["seconds"]


def measure(name: str, folder: Path, arguments: argparse.Namespace) -> None:
    def job_of(workload: Any) -> Path:
        return write_job(workload, folder, arguments.threads, arguments.sst2)

    if name == "long-rows":
        print(name)
        for tokens in (512, 1024, 2048, 4096):
            memory = Nebula(job_of(long_rows(tokens)), arguments.settings)().memory
            print(f"  {tokens:5} tokens {memory // MEBIBYTE:7} MiB", flush=True)
    elif name == "windows":
        print(name)
        for tokens in (2048, 8192, 32768):
            run = Nebula(job_of(windowed(tokens)), arguments.settings)()
            print(
                f"  {tokens:5} tokens {run.step:6.2f} s {run.memory // MEBIBYTE:7} MiB", flush=True
            )
    elif name == "start-up":
        job, out = job_of(WORKLOADS["bert-base"]), folder / "train"
        run_quietly("nebula", "plan", job)  # Leaves the ONNX export in the cache.
        shutil.rmtree(out, ignore_errors=True)
        first, again = seconds_to_next_step(job, out), seconds_to_next_step(job, out)
        print(f"{name}\n  {first:.1f} s from ONNX to the first step, {again:.1f} s after a stop")
    else:
        steps = arguments.steps or WORKLOADS[name].timed_steps
        precision = "bf16" if arguments.bf16 else "fp32"
        workload = replace(WORKLOADS[name], timed_steps=steps, precision=precision)
        compare(name, job_of(workload), arguments)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*WORKLOADS, "long-rows", "windows", "start-up"]
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="timed steps in a round")
    parser.add_argument("--peer", choices=PEERS, default="both", help="compiling takes minutes")
    parser.add_argument("--bf16", action="store_true", help="for both sides; PyTorch autocasts")
    parser.add_argument("--profile", action="store_true", help="counts any workload's arithmetic")
    parser.add_argument("--set", action="append", default=[], help="changes Nebula's job only")
    parser.add_argument("--out", type=Path, help="keeps the jobs, bundles and profiles here")
    data = Path(os.environ.get("NEBULA_DATA_DIR", "."), "sst2")
    parser.add_argument("--sst2", type=Path, default=data, help="folder of SST-2's train.tsv")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no workload {unknown.pop()}; choose from {', '.join(names)}")
    arguments.settings = [f"--set={assignment}" for assignment in arguments.set]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or ["reference"]:
            measure(name, (arguments.out or Path(scratch)) / name, arguments)


if __name__ == "__main__":
    main()
