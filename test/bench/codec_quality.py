"""Measures what `int4` on every link costs training, against no compression.

    NEBULA_DATA_DIR=... tools/dev bench codec_quality PART... --out DIR

gradient  The error of the whole gradient: SmolLM2-135M with LoRA, 4 rows of 128 tokens, cut before
          layer 13 and before the last norm. The weights stand still, and steps 4 to 8 count.
large     The same for SmolLM2-1.7B, cut before layer 10.
bert      The same for all of all-MiniLM-L6-v2 on SST-2, cut in its middle.
lora      Perplexity after 500 LoRA steps of SmolLM2-135M on four clouds, for two seeds.
scratch   The same after 2,000 steps of a small decoder that reads bytes, from random weights. Such
          runs scatter, so it takes six seeds, with `int5` too, and two with `int8`.

All text is WikiText-2's. Nothing is timed, and finished runs in DIR are not run again.
"""

import argparse
import json
import math
import os
import shutil
import statistics
from itertools import pairwise
from pathlib import Path

import numpy as np
import transformers
from safetensors.numpy import load_file, save_file

import tasks
from harness import read_lines, settings, write_job

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CLOUDS = ("home", "east", "west", "south")
FROM_SCRATCH = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": False,
}


def write_rows(folder, source, length, counts):
    """Whole rows of tokens, or of bytes if there is no `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {"train": "valid.txt", "eval": "test.txt"}
    for (name, file), count in zip(files.items(), counts, strict=False):
        text = Path(os.environ["NEBULA_DATA_DIR"], "mono/wikitext-2", file).read_text()
        if source:
            ids = transformers.AutoTokenizer.from_pretrained(source)(text, verbose=False).input_ids
        else:
            ids = list(text.encode())
        ids = np.array(ids[: len(ids) // length * length]).reshape(-1, length)
        ids = np.random.default_rng(0).permutation(ids)[:count]
        tensors = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
        save_file(tensors, folder / f"{name}.safetensors")
    return {name: f"{name}.safetensors" for name in ("train", "eval")[: len(counts)]}


def write_pipeline(folder, route, cuts, *, model, data, train):
    clouds = list(dict.fromkeys(route))
    links = dict.fromkeys(tuple(sorted(pair)) for pair in pairwise(route))
    folder.mkdir(parents=True, exist_ok=True)
    return write_job(
        folder / "job.toml",
        model=model,
        data=data | {"share_with": clouds[1:]},
        train=train | {"dropout": False, "eval_at_start": False},
        partition={"clouds": list(route), "cuts": cuts},
        cloud=[{"name": name, "threads": 1} for name in clouds],
        link=[{"between": list(pair)} for pair in links],
    ), len(links)


def run(job, links, codec, seed=0):
    out = job.parent / f"{codec}-{seed}"
    values = {f"link.{i}.{way}": codec for i in range(links) for way in ("forward", "backward")}
    if not (out / "summary.json").exists():
        tasks.nebula("train", job, *settings(values | {"train.seed": seed}), "--out", out)
        shutil.rmtree(out / "model")
    return out


def compare_gradients(folder, route, cuts, *, model, data, rows, values=None):
    """With no memory of earlier steps, Adam's first moment is the gradient."""
    still = {"learning_rate": 0, "betas": [0, 0.999], "clip_norm": 0, "batch_size": rows}
    still |= {"steps": 8, "checkpoint_every": 1, "keep_checkpoints": 5}
    job, links = write_pipeline(folder, route, cuts, model=model, data=data, train=still)
    exact, coded = (run(job, links, codec) for codec in ("none", "int4"))

    def gradient(out, step):
        files = sorted(out.glob(f"clouds/*/checkpoints/step-{step}/optimizer.safetensors"))
        tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
        return np.concatenate(
            [tensors[n].ravel() for n in sorted(tensors) if n.endswith("exp_avg")]
        )

    pairs = ((gradient(exact, step), gradient(coded, step)) for step in range(4, 9))
    errors = [np.linalg.norm(theirs - true) / np.linalg.norm(true) for true, theirs in pairs]
    steps = read_lines(coded / "metrics.jsonl")[3:]
    recorded = [
        max(v for key, v in step.items() if key.startswith("codec_error")) for step in steps
    ]
    sent = statistics.mean(step["wire_bytes"] for step in steps)
    whole = statistics.mean(step["wire_bytes"] for step in read_lines(exact / "metrics.jsonl")[3:])
    print(
        f"{folder.name}: error {np.mean(errors):.1%} ({min(errors):.1%} to {max(errors):.1%}), "
        f"recorded {np.mean(recorded):.1%}, {8 * sent / (values or whole / 4):.2f} bits a value",
        flush=True,
    )


def decoder_gradient(folder, source, layer):
    width = transformers.AutoConfig.from_pretrained(source).hidden_size
    compare_gradients(
        folder,
        ("home", "east", "home"),
        [f"layers.{layer}", "model.norm"],
        model={"source": source, "task": "causal-lm", "lora": {"rank": 8}},
        data=write_rows(folder, source, 128, [32]),
        rows=4,
        values=4 * 4 * 128 * width,
    )


def gradient(out):
    decoder_gradient(out / "gradient", SMALL, 13)


def large(out):
    decoder_gradient(out / "large", LARGE, 10)


def bert(out):
    train = Path(os.environ["NEBULA_DATA_DIR"], "sst2/train.tsv")
    compare_gradients(
        out / "bert",
        CLOUDS[:2],
        ["layer.3"],
        model={"source": tasks.MINILM, "task": "classification"},
        data={"train": train, "text": ["sentence"], "label": "label", "max_length": 64},
        rows=32,
    )


def compare_perplexities(job, links, codec="int4", seeds=2):
    costs = []
    for seed in range(seeds):
        summaries = (run(job, links, it, seed) / "summary.json" for it in ("none", codec))
        exact, coded = (math.exp(json.loads(it.read_text())["eval"]["loss"]) for it in summaries)
        costs.append(coded / exact - 1)
        print(f"{job.parent.name}, seed {seed}: {exact:.4f}, with {codec} {coded:.4f}", flush=True)
    print(f"{job.parent.name}, {codec}: {statistics.mean(costs):+.2%} of perplexity", flush=True)


def lora(out):
    folder = out / "lora"
    pipeline = write_pipeline(
        folder,
        CLOUDS,
        ["layers.9", "layers.18", "layers.27"],
        model={"source": SMALL, "task": "causal-lm", "lora": {"rank": 8}},
        data=write_rows(folder, SMALL, 64, [1000, 128]),
        train={"steps": 500, "batch_size": 2, "micro_batches": 1, "learning_rate": 3e-4},
    )
    compare_perplexities(*pipeline)


def scratch(out):
    folder = out / "scratch"
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(FROM_SCRATCH))
    train = {"steps": 2000, "batch_size": 8, "micro_batches": 2, "learning_rate": 2e-3}
    pipeline = write_pipeline(
        folder,
        CLOUDS,
        ["layers.1", "layers.2", "layers.3"],
        model={"source": "model", "init": "random", "task": "causal-lm"},
        data=write_rows(folder, None, 64, [16000, 1024]),
        train=train | {"warmup_steps": 100, "checkpoint_every": 0},
    )
    for codec, seeds in {"int4": 6, "int5": 6, "int8": 2}.items():
        compare_perplexities(*pipeline, codec, seeds)


def main():
    parts = {part.__name__: part for part in (gradient, large, bert, lora, scratch)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts, metavar="PART")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    arguments = parser.parse_args()
    if "NEBULA_DATA_DIR" not in os.environ:
        parser.error("set NEBULA_DATA_DIR to a folder with sst2/ and mono/")
    for name in arguments.parts:
        parts[name](arguments.out.resolve())


if __name__ == "__main__":
    main()
