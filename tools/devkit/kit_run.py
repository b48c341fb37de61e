"""Checks Nebula on this machine's GPU, and times the reference workload beside PyTorch.

It runs the conformance cases. Then it trains a BERT in each precision, compares the first steps
with those that a CPU took, and times the later ones. Only the lack of a usable GPU stops it.
"""

import argparse
import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

PART_SECONDS = 1200
KIT = Path(__file__).resolve().parent
# How far a loss or a gradient norm may be from the CPU's fp32, as a share of it.
TOLERANCES = {"fp32": 1e-3, "tf32": 2e-2, "bf16": 1e-1}
# These assemble kernels and record graphs, on both sides.
WARMUP_STEPS = 5


def library_path() -> str:
    """The kit's own libraries, the user's, and those of CUDA that came with PyTorch."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or [] if wheels else []
    folders = [folder for root in roots for folder in sorted(Path(root).glob("*/lib"))]
    if any(Path(sys.prefix, "lib").glob("libcublas.so*")):
        folders.append(Path(sys.prefix, "lib"))
    paths = [KIT / "lib", os.environ.get("LD_LIBRARY_PATH"), *folders]
    return ":".join(str(path) for path in paths if path)


class Kit:
    def __init__(self, out: Path, steps: int) -> None:
        self.out, self.steps = out, steps
        self.failures: list[str] = []

    def call(self, name: str, *command: str | Path, **environment: str) -> str | None:
        """Returns what the command printed, or None if it failed. The log keeps both."""
        print(f"{name} ...", flush=True)
        # A kernel that hangs must not keep the other parts from running.
        limited = ["timeout", "--verbose", "--signal=KILL", str(PART_SECONDS), *command]
        done = subprocess.run(
            limited, capture_output=True, text=True, env=os.environ | environment, check=False
        )
        with (self.out / "log.txt").open("a") as log:
            log.write(f"==> {name}\n{done.stdout}{done.stderr}\n")
        if done.returncode == 0:
            return done.stdout
        if "nothing was tested" in done.stderr:
            sys.exit(done.stdout.strip())
        self.failures.append(name)
        print((done.stdout + done.stderr)[-3000:], flush=True)
        return None

    def neb_run(self, name: str, *arguments: str | Path) -> str | None:
        return self.call(name, KIT / "bin/neb-run", *arguments, LD_LIBRARY_PATH=library_path())

    def train(self, precision: str, steps: int, *options: str) -> list[dict[str, Any]]:
        name = " ".join(["Nebula in", precision, *options])
        with tempfile.TemporaryDirectory() as run:
            # A checkpoint in between would count as a step's time.
            settings = (f"--set=train.{key}={steps}" for key in ("steps", "checkpoint_every"))
            bundle = KIT / "bundles" / precision
            if self.neb_run(name, bundle, *settings, *options, "--out", run) is None:
                return []
            return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))

    def time_nebula(self, precision: str) -> float | None:
        expected = json.loads((KIT / "workload.json").read_text())["expected"]
        metrics = self.train(precision, WARMUP_STEPS + self.steps)
        # The profile runs without graphs, so it shows where time goes or which step fails.
        again = self.train(precision, len(expected), "--profile")
        for wanted, got, repeated in zip(expected, metrics, again or metrics, strict=False):
            for key, value in wanted.items():
                where = f"{precision}, {key} of step {got['step']}"
                if not math.isclose(got[key], value, rel_tol=TOLERANCES[precision]):
                    self.failures.append(f"{where}: {got[key]}, but {value} on the CPU")
                if got[key] != repeated[key]:
                    self.failures.append(f"{where}: {got[key]}, but then {repeated[key]}")
        return median_step([line["seconds"] for line in metrics])

    def time_pytorch(self, device: str, mode: str) -> dict[str, float | None]:
        command = [str(KIT / "workload.json"), device, mode, str(WARMUP_STEPS + self.steps)]
        printed = self.call(f"PyTorch, {mode}", sys.executable, KIT / "peer.py", *command)
        seconds = json.loads(printed.splitlines()[-1]) if printed else {}
        return {precision: median_step(seconds.get(precision, [])) for precision in TOLERANCES}


def median_step(seconds: list[float]) -> float | None:
    return statistics.median(seconds[WARMUP_STEPS:]) if seconds else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("kit-results"), help="takes the results")
    parser.add_argument("--steps", type=int, default=100, help="timed steps (default: 100)")
    parser.add_argument("--only", choices=["self-test", "benchmark"])
    parser.add_argument("--compile", action="store_true", help="also torch.compile; takes minutes")
    parser.add_argument("--torch-device", default="cuda")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    kit = Kit(arguments.out, max(arguments.steps, 1))

    results: dict[str, Any] = {}
    if shutil.which("nvidia-smi"):
        query = ("--query-gpu=name,driver_version,memory.total", "--format=csv,noheader")
        results["gpu"] = kit.call("nvidia-smi", "nvidia-smi", *query)
        print(results["gpu"] or "", end="")
    if arguments.only != "benchmark":
        results["self_test"] = kit.neb_run("self-test", "--self-test", "--device", "cuda")
        print(results["self_test"] or "", end="")
    if arguments.only != "self-test":
        sides = {"Nebula": {precision: kit.time_nebula(precision) for precision in TOLERANCES}}
        for mode in ["eager", "compiled"] if arguments.compile else ["eager"]:
            sides[f"PyTorch, {mode}"] = kit.time_pytorch(arguments.torch_device, mode)
        results["seconds_per_step"] = sides
        print(f"\n{'ms a step':18}", *(f"{precision:>8}" for precision in TOLERANCES))
        for side, times in sides.items():
            print(f"{side:18}", *(f"{1e3 * t:8.2f}" if t else "  failed" for t in times.values()))

    results["failures"] = kit.failures
    (arguments.out / "results.json").write_text(json.dumps(results, indent=2))
    for failure in kit.failures:
        print(f"FAILED: {failure}")
    print(f"{len(kit.failures)} failures; see results.json and log.txt in {arguments.out}")
    return 1 if kit.failures else 0


if __name__ == "__main__":
    sys.exit(main())
