"""What `precision = "int8"` costs in quality: SmolLM2-135M with LoRA on WikiText-2.

  tools/dev bench integers gradient training

gradient  the first loss and the adapters' gradient, against fp32 on the unquantized weights
training  held-out perplexity after 300 steps, with the same seeds on both sides

The text comes from NEBULA_DATA_DIR.
"""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from harness import losses, settings, write_job
from large_models import write_wikitext

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = {
    "fp32": {},
    "int8 weights": {"model.quantize": "int8"},
    "int8 weights and products": {"model.quantize": "int8", "train.precision": "int8"},
}


def run(job, out, changes):
    command = ["nebula", "compile", job, *settings(changes), "--out", out / "bundles"]
    subprocess.run(command, check=True, capture_output=True)
    command = ["neb-run", out / "bundles/local", "--out", out / "run"]
    subprocess.run(command, check=True, capture_output=True)
    return out / "run"


def gradient(job):
    """AdamW's first moment after one step is the gradient, but for a factor."""
    exact = None
    for name, way in WAYS.items():
        one_step = {"train.steps": 1, "train.batch_size": 4, "train.clip_norm": 0, "data.eval": ""}
        out = run(job, job.parent / "gradient" / name, way | one_step)
        state = load_file(out / "checkpoints/step-1/optimizer.safetensors")
        found = np.concatenate(
            [it.ravel() for key, it in sorted(state.items()) if key.endswith(".exp_avg")]
        )
        exact = found if exact is None else exact
        error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        print(
            f"{name:26} first loss {losses(out)[0]:.4f}, gradient's error {error:.2%}", flush=True
        )


def training(job):
    for seed in (0, 1):
        for name in ("fp32", "int8 weights and products"):
            out = run(job, job.parent / str(seed) / name, WAYS[name] | {"train.seed": seed})
            loss = json.loads((out / "summary.json").read_text())["eval"]["loss"]
            print(f"seed {seed}, {name:26} perplexity {math.exp(loss):.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {"gradient": gradient, "training": training}
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_wikitext(Path(scratch), held_out=48, model=MODEL)
        job = write_job(
            Path(scratch, "job.toml"),
            model={"source": MODEL, "task": "causal-lm", "lora": {"rank": 8, "alpha": 16}},
            data={"train": "train.safetensors", "eval": "eval.safetensors"},
            train={"steps": 300, "batch_size": 1, "learning_rate": 2e-4, "eval_every": 0},
            cloud=[{"name": "local"}],
        )
        for name in arguments.parts:
            parts[name](job)


if __name__ == "__main__":
    main()
