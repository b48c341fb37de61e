"""Packs a kit that checks Nebula on a GPU machine which has only NVIDIA's driver and PyTorch.

The kit holds neb-run with its libraries, the conformance cases, and the reference workload's
bundle in each precision. Unpack it anywhere, and run `python3 nebula-kit/run.py`.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from workloads import WORKLOADS, Workload, write_job

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
MOST_BYTES = 50_000_000
PRECISIONS = ("fp32", "tf32", "bf16")
CHECKED_STEPS = 3
# Every machine has these, and its own must go with its loader and its driver.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def call(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def add_runtime(kit: Path) -> None:
    for folder in ("bin", "lib"):
        (kit / folder).mkdir()
    call("strip", "-o", kit / "bin/neb-run", BUILD / "bin/neb-run")
    for name, path in re.findall(r"(\S+) => (/.*) \(", call("ldd", BUILD / "bin/neb-run")):
        if not SYSTEM_LIBRARIES.match(name):
            shutil.copy(path, kit / "lib" / name)


def save_model(folder: Path) -> None:
    """Random weights would not fit the kit. These repeat, with a period that gzip can see and
    that divides no width, so rows still differ."""
    period = 4093
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    for weight in model.parameters():
        flat = weight.detach().view(-1)
        flat.copy_(flat[-period:].repeat(len(flat) // period + 1)[: len(flat)])
    model.save_pretrained(folder)


def add_benchmark(kit: Path, scratch: Path, workload: Workload, arch: str) -> None:
    job = write_job(replace(workload, timed_steps=CHECKED_STEPS), scratch, 2, scratch)
    save_model(scratch / "model")

    def compile_job(out: Path, *settings: str) -> Path:
        common = ("model.init=pretrained", "train.micro_batches=1")
        options = [f"--set={setting}" for setting in (*common, *settings)]
        call(BUILD / "bin/nebula", "compile", job, *options, "--out", out)
        return out / "local"

    # Dropout's masks are the same on every device, so the CPU's losses are the GPU's.
    steps = f"--set=train.steps={CHECKED_STEPS}"
    call(BUILD / "bin/neb-run", compile_job(scratch / "cpu"), steps, "--out", scratch / "run")
    metrics = map(json.loads, (scratch / "run/metrics.jsonl").read_text().splitlines())
    expected = [{key: line[key] for key in ("loss", "gradient_norm")} for line in metrics]
    for precision in PRECISIONS:
        on_gpu = ("cloud.local.device=cuda", f"cloud.local.arch={arch}")
        bundle = compile_job(scratch / precision, *on_gpu, f"train.precision={precision}")
        shutil.copytree(bundle, kit / "bundles" / precision)
    config = transformers.AutoConfig.from_pretrained(scratch / "model").to_dict()
    facts = {"config": config, "rows": workload.rows, "tokens": workload.tokens}
    (kit / "workload.json").write_text(json.dumps(facts | {"expected": expected}, indent=2))


def pack(out: Path, arch: str, workload: Workload) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "nebula-kit")
        kit.mkdir()
        add_runtime(kit)
        cases = kit / "share/nebula/self-test"
        call(BUILD / "test/bin/neb-write-self-test", cases, f"cuda:{arch}")
        add_benchmark(kit, Path(scratch, "work"), workload, arch)
        shutil.copy(HERE / "kit_run.py", kit / "run.py")
        shutil.copy(HERE / "kit_peer.py", kit / "peer.py")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(out, "w:gz", compresslevel=6) as archive:
            archive.add(kit, kit.name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev device-kit", description=__doc__)
    parser.add_argument("--out", type=Path, default=BUILD / "nebula-kit.tar.gz")
    parser.add_argument("--arch", default="sm_80", help="runs on later cards too (default: sm_80)")
    arguments = parser.parse_args()
    pack(arguments.out, arguments.arch, WORKLOADS["reference"])
    size = arguments.out.stat().st_size
    print(f"{arguments.out}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"the kit has outgrown its {MOST_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
