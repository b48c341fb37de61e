"""Packs a kit that checks and times Nebula on a GPU machine with PyTorch, transformers and PEFT.

The kit holds neb-run with its libraries, the conformance cases, and bundles whose weights come from
a seed. Unpack it anywhere, and run `python3 nebula-kit/run.py`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomlkit
import torch
import transformers

import gpu_workloads as workloads
from gpu_workloads import Config

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
MOST_BYTES = 50_000_000
# Every machine has these, and its own must go with its loader and its driver.
SYSTEM_LIBRARIES = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
FULL = {"model.lora": ""}
INT4 = {"model.quantize": "int4"}
# See backends/cuda/Tuning.h.
TUNINGS = ("share=8", "threads=128", "threads=512", "score_bytes=67108864", "chunk_positions=1024")
INT4_TUNING = "widened_bytes=33554432"


@dataclass(frozen=True)
class Job:
    config: Config
    rows: int
    tokens: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    tuning: str = ""
    clouds: int = 1
    is_padded: bool = False

    def given(self, settings: Mapping[str, Any]) -> "Job":
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True)
class Sizes:
    """`small` is checked against PyTorch, `timed` is timed beside it, and `varied` in each tuning.
    The logits of `huge` are one tensor of over 2^31 elements."""

    small: Job
    checked_steps: int
    huge: Job
    timed: Mapping[str, Job]
    varied: Job


_SMALL = {
    **workloads.with_layers(workloads.LLAMA_8B, 2),
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1031,
}
TRUE_SIZES = Sizes(
    small=Job(_SMALL, 4, 256),
    checked_steps=50,
    huge=Job({**_SMALL, "vocab_size": 128256}, 17, 1024),
    timed={
        "1B": Job(workloads.LLAMA_1B, 2, 2048),
        "8B": Job(workloads.LLAMA_8B, 2, 2048),
        "8B in int4": Job(workloads.LLAMA_8B, 2, 2048, INT4 | {"cloud.home.memory": "7.4GiB"}),
    },
    varied=Job(workloads.with_layers(workloads.QWEN_7B, 2), 1, 2048),
)


def call(*command: str | Path, **environment: str) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def list_checks(small: Job) -> dict[str, Job]:
    def family(model_type: str, **others: Any) -> Job:
        return replace(small, config={**small.config, "model_type": model_type, **others})

    return {
        "llama fp32": small.given(FULL | {"train.precision": "fp32"}),
        "llama tf32": small.given(FULL | {"train.precision": "tf32"}),
        "llama bf16": small.given(FULL),
        "qwen2 lora bf16": family("qwen2"),
        "gemma2 bf16": family("gemma2", sliding_window=small.tokens // 2).given(FULL),
    }


class Packer:
    def __init__(self, kit: Path, scratch: Path, archs: Sequence[str]) -> None:
        self.kit, self.scratch, self.archs = kit, scratch, archs
        self.jobs: dict[str, Any] = {}

    def add_runtime(self) -> None:
        for folder in ("bin", "lib"):
            (self.kit / folder).mkdir()
        call("strip", "-o", self.kit / "bin/neb-run", BUILD / "bin/neb-run")
        for name, path in re.findall(r"(\S+) => (/.*) \(", call("ldd", BUILD / "bin/neb-run")):
            if not SYSTEM_LIBRARIES.match(name):
                shutil.copy(path, self.kit / "lib" / name)
        targets = (f"cuda:{arch}" for arch in self.archs)
        call(BUILD / "test/bin/neb-write-self-test", self.kit / "share/nebula/self-test", *targets)
        for script in (HERE / "kit_parts").glob("*.py"):
            shutil.copy(script, self.kit)

    def add(self, name: str, job: Job, *, is_shared: bool = False, on_cpu: bool = False) -> None:
        """With `is_shared`, the kit holds the model's folder, so that PyTorch can load it too."""
        print(f"Compiling {name}", flush=True)
        folder = self.scratch / name
        padding = job.tokens // 4 if is_shared or job.is_padded else 0
        file = workloads.write_job(folder, job.config, job.rows, job.tokens, padding)
        tables: dict[str, Any] = tomlkit.loads(file.read_text()).unwrap()
        model = f"models/{job.config['model_type']}"
        if is_shared:
            save_model(job.config, self.kit / model)
            shutil.copy(folder / "rows.safetensors", self.kit / model)
            tables["model"] |= {"source": str(self.kit / model), "init": "pretrained"}
        if job.clouds == 2:
            tables["cloud"].append(tables["cloud"][0] | {"name": "far"})
            tables["link"] = [{"between": ["home", "far"], "forward": "none", "backward": "none"}]
            tables["data"]["trust"] = ["far"]
        for arch in ("cpu",) if on_cpu else self.archs:
            for cloud in tables["cloud"]:
                cloud |= {"device": "cpu", "target": "x86-64-v2"} if on_cpu else {"arch": arch}
            file.write_text(tomlkit.dumps(tables))
            settings = (f"--set={key}={value}" for key, value in job.settings.items())
            out = f"--out={self.kit / 'bundles' / arch / name}"
            command = ["compile", str(file), *settings, "--fetch-weights", out]
            call(BUILD / "bin/nebula", *command, NEBULA_CUDA_TUNING=job.tuning)
        self.jobs[name] = {
            "config": job.config,
            "rows": job.rows,
            "tokens": job.tokens,
            "model": model if is_shared else None,
            "lora": None if "model.lora" in job.settings else workloads.LORA,
            "precision": job.settings.get("train.precision", "bf16"),
            "is_quantized": "model.quantize" in job.settings,
            "learning_rate": tables["train"]["learning_rate"],
        }


def save_model(config: Config, folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    # Fresh biases are zeros, and fresh attention is nearly uniform, which would hide mistakes.
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(folder)


def pack(out: Path, archs: Sequence[str], sizes: Sizes) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "nebula-kit")
        kit.mkdir()
        packer = Packer(kit, Path(scratch, "jobs"), archs)
        packer.add_runtime()
        checks = list_checks(sizes.small)
        for name, job in checks.items():
            packer.add(name, job, is_shared=True)
        whole = checks["llama fp32"]
        packer.add("two clouds", replace(whole, clouds=2), is_shared=True)
        for key in ("replicas", "devices"):
            packer.add(f"two {key}", whole.given({f"cloud.home.{key}": 2}), is_shared=True)
        for on_cpu in (False, True):
            packer.add("int4", sizes.small.given(INT4), is_shared=True, on_cpu=on_cpu)
        huge = sizes.huge.given({"train.micro_batches": 1})
        packer.add("logits in chunks", replace(huge, tuning=f"chunk_positions={huge.tokens}"))
        packer.add("logits whole", replace(huge, tuning=f"chunk_positions={1 << 30}"))
        for name, job in sizes.timed.items():
            packer.add(name, job)
        variants = {
            tuning or "usual": replace(sizes.varied, tuning=tuning) for tuning in ("", *TUNINGS)
        }
        variants["padded"] = replace(sizes.varied, is_padded=True)
        for tuning in ("", INT4_TUNING):
            variants[f"int4 {tuning or 'usual'}"] = replace(sizes.varied.given(INT4), tuning=tuning)
        for name, job in variants.items():
            packer.add(name, job)

        contents = {"archs": archs, "jobs": packer.jobs, "checked_steps": sizes.checked_steps}
        contents |= {"checked": list(checks), "timed": list(sizes.timed), "varied": list(variants)}
        (kit / "kit.json").write_text(json.dumps(contents, indent=2))
        for listing in kit.glob("bundles/*/*/plan.*"):
            listing.unlink()
        out.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(out, "w:xz", preset=3) as archive:
            archive.add(kit, kit.name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev device-kit", description=__doc__)
    parser.add_argument("--out", type=Path, default=BUILD / "nebula-kit.tar.xz")
    parser.add_argument(
        "--arch", nargs="+", default=["sm_80", "sm_90"], help="each also runs on later cards"
    )
    arguments = parser.parse_args()
    pack(arguments.out, arguments.arch, TRUE_SIZES)
    size = arguments.out.stat().st_size
    print(f"{arguments.out}: {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"the kit has outgrown its {MOST_BYTES / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
