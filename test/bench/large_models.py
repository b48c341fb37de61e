"""Models that fit in no one cloud: what compiling and training them takes.

  tools/dev bench large_models compiling quantized

compiling  SmolLM2-1.7B with LoRA on two clouds: memory, cache, bundles, and losses beside PEFT's
quantized  its memory, step time and loss in int8 and int4, beside PEFT with and without NF4
tuning     it trains in int4 in two clouds of 1.25 GB, and PEFT scores the adapter
uploading  what `nebula run` sends for it to a cloud behind SSH, at first and for a new rate
8b         random weights of Llama 3.1 8B's shape train in two clouds of 4 GB, and resume
70b        each cloud of examples/llama-70b compiles
adamw8bit  its evaluation loss and memory beside AdamW's

The first four download 3.4 GB and read WikiText-2 from NEBULA_DATA_DIR. 8b takes 22 GB of disk.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import psutil
from safetensors.numpy import save_file

from bare_clouds import Run
from harness import read_lines, settings, write_job
from nebula import cache
from nebula.export.safetensors_writer import LazyTensor, write_shards
from nebula.remote.state import State
from nebula.training.folder import TrainingFolder
from ssh_hosts import Hosts

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CLOUDS = ("home", "rented")
TOKENS, ROWS = 128, 2
PEAKS = ("peak_memory_bytes", "peak_tensor_bytes")
EXAMPLES = Path(__file__).parents[2] / "examples"
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


def gigabytes(count):
    return f"{count / 1e9:.2f} GB"


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def watched(*command):
    """Its seconds, and the most private memory that it and its children held together."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command))) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [it.memory_info() for it in (process, *process.children(recursive=True))]
                peak = max(peak, sum(it.rss - it.shared for it in family))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command[1]} failed")
    return time.perf_counter() - start, peak


def checkpoint_folder(model=MODEL):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))


def save_rows(file, ids):
    save_file({"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}, file)


def write_wikitext(folder, held_out=8, model=MODEL):
    """Its validation part to train on, and the start of its test part to evaluate on."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint_folder(model) / "tokenizer.json"))
    source = Path(os.environ["NEBULA_DATA_DIR"], "mono/wikitext-2")
    for name, part, most in (("train", "valid", None), ("eval", "test", held_out)):
        ids = tokenizer.encode((source / f"{part}.txt").read_text()).ids
        rows = np.reshape(ids[: len(ids) // TOKENS * TOKENS], (-1, TOKENS))
        save_rows(folder / f"{name}.safetensors", rows[:most])


def two_clouds(folder, model, train, cloud=None, link=None):
    return write_job(
        folder / "job.toml",
        model={"source": MODEL, "task": "causal-lm", "lora": {"rank": 8, "alpha": 16}} | model,
        data={"train": "train.safetensors"},
        train={"batch_size": ROWS, "learning_rate": 2e-4, "shuffle": False} | train,
        cloud=[{"name": name, **(cloud or {})} for name in CLOUDS],
        link=[{"between": CLOUDS, **(link or {"forward": "none", "backward": "none"})}],
    )


def compile_job(job, *options):
    shutil.rmtree(job.parent / "bundles", ignore_errors=True)
    return watched(
        "nebula", "compile", job, "--fetch-weights", "--out", job.parent / "bundles", *options
    )


def train(job, name, weights, *flags):
    """Runs the compiled clouds. Returns their steps, and their summaries joined."""
    compiled = SimpleNamespace(folder=job.parent, clouds=CLOUDS, links=[CLOUDS])
    with Run(compiled, job.parent / name, f"--weights={weights}", *flags) as run:
        run.start()
        for cloud in CLOUDS:
            if run.processes[cloud].wait():
                sys.exit(run.log(cloud))
    summaries = [json.loads((run.folder / cloud / "summary.json").read_text()) for cloud in CLOUDS]
    steps = read_lines(run.folder / "home/metrics.jsonl")
    peaks = {key: {c: s[key][c] for c, s in zip(CLOUDS, summaries, strict=True)} for key in PEAKS}
    return SimpleNamespace(
        folder=run.folder,
        losses=[step["loss"] for step in steps],
        seconds=statistics.median(step["seconds"] for step in steps[1:]),
        memory=peaks["peak_memory_bytes"],
        tensors=peaks["peak_tensor_bytes"],
    )


def peer(folder, *arguments):
    command = [sys.executable, Path(__file__).with_name("peft_peer.py"), MODEL, folder, *arguments]
    return SimpleNamespace(**json.loads(subprocess.check_output(list(map(str, command)))))


def compiling(folder):
    write_wikitext(folder)
    job = two_clouds(folder, {}, {"steps": 3, "lr_schedule": "constant"})
    seconds, memory = compile_job(job)
    print(f"Compiling took {seconds:.0f} s and {gigabytes(memory)} of private memory.")
    print(f"The cache has {bytes_in(cache.root()) / 1e6:.0f} MB.")
    print(f"The far bundle has {bytes_in(folder / 'bundles/rented') / 1e6:.0f} MB.")
    run, weights = train(job, "run", checkpoint_folder()), checkpoint_folder() / "model.safetensors"
    plan = json.loads((folder / "bundles/plan.json").read_text())["clouds"]
    variables = sum(it["weights"]["stored_bytes"] + 12 * it["trained"]["values"] for it in plan)
    activations = sum(run.tensors.values()) - variables
    held = sum(run.memory.values()) - activations
    print(
        f"The workers held {gigabytes(activations)} of activations and {gigabytes(held)} beside "
        f"them, {held / weights.stat().st_size:.3f} times the checkpoint."
    )
    expected = peer(folder, "--steps=3", "--learning-rate=2e-4", "--start-from-bundles").losses
    print(f"Losses: {run.losses}\nPEFT's: {expected}")


def quantized(folder):
    """The rate is too small to change anything, so the steps' mean loss is that of their rows."""
    write_wikitext(folder)
    steps, results = 4, {}
    for kind in ("float32", "nf4"):
        results[f"PEFT, {kind}"] = peer(folder, f"--steps={steps}", f"--weights={kind}")
    for kind in ("int8", "int4"):
        job = two_clouds(folder, {"quantize": kind}, {"steps": steps, "learning_rate": 1e-12})
        compile_job(job)
        run = train(job, kind, checkpoint_folder())
        run.memory = sum(run.memory.values())
        results[f"Nebula, {kind}"] = run
    exact = statistics.mean(results["PEFT, float32"].losses)
    for name, it in results.items():
        loss = statistics.mean(it.losses)
        print(
            f"{name:14} {gigabytes(it.memory):>9} {it.seconds:6.1f} s a step  "
            f"loss {loss:.4f} ({loss - exact:+.4f})"
        )


def tuning(folder):
    write_wikitext(folder)
    job = two_clouds(
        folder,
        {"quantize": "int4"},
        {"steps": 100, "shuffle": True},
        cloud={"memory": "1.25GB"},
        link={"bandwidth": "10Mbit/s", "rtt": "50ms"},
    )
    compile_job(job)
    run = train(job, "run", checkpoint_folder(), "--slow-links")
    peaks = " and ".join(map(gigabytes, run.memory.values()))
    print(f"{len(run.losses)} steps of {run.seconds:.1f} s, in processes of {peaks}.")
    runs = [run.folder / cloud for cloud in CLOUDS]
    seconds, memory = watched("nebula", "export", job, *runs, "--out", folder)
    print(f"The export took {seconds:.0f} s and {gigabytes(memory)} of private memory.")
    scores = peer(folder, "--score")
    print(
        f"Held-out loss in PEFT, on the unquantized base: {scores.base:.4f} without the adapter, "
        f"{scores.adapted:.4f} with it, and {scores.merged:.4f} for the merged model in bfloat16."
    )


def uploading(folder):
    write_wikitext(folder)
    job, out = two_clouds(folder, {}, {"steps": 100}, link={"forward": "int8"}), folder / "run"
    home = TrainingFolder(out)
    (folder / "hosts").mkdir()
    with Hosts(folder / "hosts") as hosts:
        hub = {key: value for key, value in os.environ.items() if key == "HF_ENDPOINT"}
        cable = hosts.add("far", environment=hub).cable
        for purpose, rate in (("the first step", 2e-4), ("a new learning rate", 1e-4)):
            before = cable.sent
            choices = settings({"cloud.rented.ssh": "far", "train.learning_rate": rate})
            command = hosts.start(job, out, *choices)
            command.wait_until(lambda: (state := State.load(home)) and state.is_running)
            print(f"Home sent {(cable.sent - before) / 1e6:.2f} MB for {purpose}.")
            command.wait_for_steps(1)
            subprocess.run(["nebula", "stop", out], check=True)
            print(command.finish(75))


def write_random_llama(folder, config):
    """Each tensor is another stretch of one pool of normal values."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (keys, width) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, inner)}
    layer |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    shapes = {"model.embed_tokens": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (width,), "lm_head": (config["vocab_size"], width)}
    random, piece = np.random.default_rng(0), 1 << 22
    pool = (0.02 * random.standard_normal(8 * piece, np.float32)).astype(ml_dtypes.bfloat16)

    def pieces(shape):
        if len(shape) == 1:
            yield np.ones(shape, ml_dtypes.bfloat16)
            return
        for done in range(0, math.prod(shape), piece):
            yield pool[random.integers(7 * piece) :][: min(piece, math.prod(shape) - done)]

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{n}.weight": LazyTensor("BF16", s, partial(pieces, s)) for n, s in shapes.items()}
    write_shards(folder, tensors)


def llama_8b(folder):
    write_random_llama(model := folder / "llama", LLAMA_8B)
    ids = np.random.default_rng(0).integers(LLAMA_8B["vocab_size"], size=(ROWS, TOKENS))
    save_rows(folder / "train.safetensors", ids)
    job = two_clouds(
        folder,
        {"source": str(model), "quantize": "int4"},
        {"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 0},
        cloud={"memory": "4GB"},
        link={"bandwidth": "10Mbit/s", "rtt": "50ms"},
    )
    seconds, memory = compile_job(job)
    print(f"Compiling took {seconds:.0f} s and {gigabytes(memory)} of private memory.")
    run = train(job, "run", model, "--slow-links")
    peaks = " and ".join(map(gigabytes, run.memory.values()))
    print(f"A step took {run.seconds:.0f} s, in processes of {peaks}. Losses: {run.losses}")
    shutil.copytree(run.folder, folder / "again")
    for cloud in CLOUDS:
        shutil.rmtree(folder / "again" / cloud / "checkpoints/step-3")
        (folder / "again" / cloud / "summary.json").unlink()
    train(job, "again", model)

    def last_state(name):
        files = sorted((folder / name).glob("*/checkpoints/step-3/*.safetensors"))
        return [cache.file_digest(file) for file in files]

    is_same = len(last_state("run")) == 4 and last_state("run") == last_state("again")
    print(f"Resumed from step 2, it ends with {'the same bits' if is_same else 'OTHER BITS'}.")


def llama_70b(folder, names):
    job = EXAMPLES / "llama-70b/job.toml"
    printed = subprocess.check_output(["neb-compile", job, "--print-job"])
    for name in names or [cloud["name"] for cloud in json.loads(printed)["cloud"]]:
        options = ["--fetch-weights", f"--cloud={name}", f"--out={folder}"]
        seconds, memory = watched("nebula", "compile", job, *options)
        size = bytes_in(folder / name) / 1e6
        print(f"{name:6} {seconds:4.0f} s {gigabytes(memory)}, to a bundle of {size:.0f} MB")


def adamw8bit(folder):
    data = Path(os.environ["NEBULA_DATA_DIR"], "sst2")
    write_wikitext(folder, held_out=32, model="distilbert/distilgpt2")
    jobs = {
        "SST-2": (
            {"source": "sentence-transformers/all-MiniLM-L6-v2", "task": "classification"},
            {"train": data / "train.tsv", "eval": data / "dev.tsv", "max_length": 64},
            {"steps": 300, "batch_size": 32},
        ),
        "WikiText-2": (
            {"source": "distilbert/distilgpt2", "task": "causal-lm"},
            {"train": "train.safetensors", "eval": "eval.safetensors"},
            {"steps": 100, "batch_size": ROWS},
        ),
    }
    for name, (model, rows, length) in jobs.items():
        job = write_job(folder / "job.toml", model=model, data=rows, train=length)
        for optimizer in ("adamw", "adamw8bit"):
            out, choice = folder / f"{name}-{optimizer}", settings({"train.optimizer": optimizer})
            watched("nebula", "train", job, *choice, "--out", out)
            summary = json.loads((out / "summary.json").read_text())
            (cloud,) = json.loads((out / "bundles/plan.json").read_text())["clouds"]
            (rank,) = summary["ranks"][cloud["name"]]
            each = 8 + rank["optimizer_state_bytes"] / cloud["trained"]["values"]
            print(
                f"{name:10} {optimizer:9} evaluation loss {summary['eval']['loss']:.4f}, "
                f"{each:.2f} bytes a weight, {gigabytes(rank['peak_memory_bytes'])} in all, "
                f"{summary['seconds_per_step']:.2f} s a step"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {"compiling": compiling, "quantized": quantized, "tuning": tuning, "8b": llama_8b}
    parts |= {"uploading": uploading}
    parts |= {"70b": lambda folder: llama_70b(folder, arguments.cloud), "adamw8bit": adamw8bit}
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cloud", action="append", help="for 70b; the default is every one")
    parser.add_argument("--out", type=Path, help="keeps the jobs, bundles and runs here")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (arguments.out or Path(scratch)).absolute() / name
            folder.mkdir(parents=True)
            os.environ["NEBULA_CACHE_DIR"] = str(folder / "cache")
            parts[name](folder)


if __name__ == "__main__":
    main()
