"""Measures data parallelism between sites of one thread each.

    NEBULA_DATA_DIR=... tools/dev bench sites PART... --out DIR

hidden   The reference workload on two sites that sync every 30 steps, at 2 Mbit/s and 100 ms,
         against the same with no limit; then with a sparser codec than `auto` takes
scratch  A small decoder that reads bytes, from random weights, for 600 steps on an English and a
         Spanish site: each of --runs against syncing every step uncompressed, for two seeds
tuning   The same for a fine-tune of all of BERT-Tiny as a masked language model
torchft  The time to a loss beside torchft's Streaming DiLoCo, between namespaces at 10 Mbit/s;
         needs root
lost     What it costs three sites when a fourth is killed for a third of the run
scale    What each of 2 and of 16 sites sends of the reference workload under int4,
         and a plan for a billion trained weights

`scratch` and `tuning` time nothing, and do not run again what has finished in DIR.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

import namespaces
import tasks
from bare_clouds import Run
from codec_quality import FROM_SCRATCH
from harness import read_lines, settings, wait_until, write_job
from links import Pair, link
from workloads import PRETRAINED_REFERENCE, WORKLOADS, random_rows

PAIR = ("home", "rented")
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
# So slow that `auto` takes its strongest codec. The runs of quality are not held to it.
CRAWL = {"link.0.bandwidth": "10kbit/s"}
RUNS, SPARSE = ["30:none:0.7:0.5:0", "30:auto:0.7:0.5:3", "30:auto"], "30:int4(topk({})):0.7:0.5:3"
SCRATCH = {"steps": 600, "batch_size": 16, "learning_rate": 2e-3, "warmup_steps": 50}


def write_sites(folder, model, data, train, **keys):
    """`data` has each site's keys, by its name. All sites are linked."""
    folder.mkdir(parents=True, exist_ok=True)
    return write_job(
        folder / "job.toml",
        model=model,
        data=[{"name": site, "cloud": site, **own} for site, own in data.items()],
        train={"strategy": "data", "checkpoint_every": 0, "eval_at_start": False, **train},
        cloud=[{"name": site, "threads": 1} for site in data],
        link=[{"between": pair, **keys} for pair in itertools.combinations(data, 2)],
    )


def random_model(folder, config, task):
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(config))
    return {"source": "model", "init": "random", "task": task}


def random_job(folder, workload, sites, train, **keys):
    folder.mkdir(parents=True, exist_ok=True)
    model, vocabulary = {"source": workload.config, "task": workload.task}, workload.vocabulary
    if not isinstance(workload.config, str):
        model = random_model(folder, workload.config, workload.task)
        vocabulary = workload.config["vocab_size"]
    save_file(random_rows(workload, vocabulary), folder / "rows.safetensors")
    data = {site: {"train": "rows.safetensors"} for site in sites}
    return write_sites(folder, model, data, {"batch_size": workload.rows, **train}, **keys)


def corpora():
    texts = Path(os.environ["NEBULA_DATA_DIR"], "mono")
    return {
        site: (texts / f"{name}.txt").read_text()
        for site, name in zip(PAIR, ("en", "es"), strict=True)
    }


def scratch_job(folder, **train):
    """Both sites score the same rows, half in each language."""
    model, held_out = random_model(folder, FROM_SCRATCH, "causal-lm"), []

    def save(name, ids):
        rows = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
        save_file(rows, folder / f"{name}.safetensors")

    for site, text in corpora().items():
        ids = np.array(list(text.encode()))
        ids = np.random.default_rng(0).permutation(ids[: len(ids) // 64 * 64].reshape(-1, 64))
        held_out.append(ids[:256])
        save(site, ids[256:][:4800])
    save("eval", np.concatenate(held_out))
    data = {site: {"train": f"{site}.safetensors"} for site in PAIR}
    data["home"]["eval"] = "eval.safetensors"
    return write_sites(folder, model, data, SCRATCH | train)


def tuning_job(folder):
    folder.mkdir(parents=True, exist_ok=True)
    held_out = []
    for site, text in corpora().items():
        lines = np.random.default_rng(0).permutation(sorted(set(text.splitlines()))).tolist()
        held_out += lines[:512]
        (folder / f"{site}.txt").write_text("\n".join(lines[512:][:4800]))
    (folder / "eval.txt").write_text("\n".join(held_out))
    data = {site: {"train": f"{site}.txt", "max_length": 32, "buckets": 1} for site in PAIR}
    data["home"]["eval"] = "eval.txt"
    train = {"steps": 600, "batch_size": 16, "learning_rate": 2e-4, "warmup_steps": 50}
    return write_sites(folder, {"source": BERT_TINY, "task": "masked-lm"}, data, train)


def train_unslowed(job, out, values):
    """Returns the last evaluation's loss and the bytes of all steps."""
    if not (out / "result.json").exists():
        tasks.nebula("compile", job, *settings(values), "--out", out / "bundles")
        pair = SimpleNamespace(folder=out, clouds=PAIR, links=[PAIR])
        with Run(pair, out / "runs") as run:
            run.finish()
        loss = read_lines(run.folder / "home/eval.jsonl")[-1]["loss"]
        (out / "result.json").write_text(json.dumps([loss, sum(run.metrics("wire_bytes"))]))
    return json.loads((out / "result.json").read_text())


def compare_quality(job, variants, seeds):
    keys = ("train.sync_every", "link.0.backward", "train.outer_learning_rate")
    keys += ("train.outer_momentum", "train.sync_delay")
    exact = []
    for variant in ("1:none", *variants):
        values = CRAWL | dict(zip(keys, variant.split(":"), strict=False))
        runs = [
            train_unslowed(job, job.parent / f"{variant}-{seed}", values | {"train.seed": seed})
            for seed in range(seeds)
        ]
        exact = exact or runs
        costs = [run[0] / base[0] - 1 for run, base in zip(runs, exact, strict=True)]
        print(
            f"  {variant:28} loss {statistics.mean(run[0] for run in runs):.4f}, "
            f"{statistics.mean(costs):+.2%} ({', '.join(f'{cost:+.2%}' for cost in costs)}), "
            f"1/{exact[0][1] / runs[0][1]:.0f} of the traffic",
            flush=True,
        )


def scratch(folder, options):
    compare_quality(
        scratch_job(folder), options.runs or [*RUNS, SPARSE.format(1 / 8)], options.seeds
    )


def tuning(folder, options):
    compare_quality(
        tuning_job(folder), options.runs or [*RUNS, SPARSE.format(1 / 16)], options.seeds
    )


def hidden(folder, _):
    """Steps 31 to 90 count, in which all fragments cross twice."""
    workload = replace(PRETRAINED_REFERENCE, timed_steps=120)
    job = random_job(folder, workload, PAIR, {"steps": 95, "sync_every": 30})
    seconds = []
    for values in ({}, link(2, 100), link(2, 100) | {"link.0.backward": "int4(topk(0.0625))"}):
        pair = Pair(job, values)
        pair()
        seconds.append(statistics.mean(step["seconds"] for step in pair.steps[30:90]))
        plan = pair.plan
        print(
            f"  {seconds[-1]:.3f} s a step, {seconds[0] / seconds[-1]:.0%}: "
            f"{plan['links'][0]['backward']}, {plan['fragments']} fragments, delay "
            f"{plan['sync_delay']}; the last step took {pair.steps[-1]['seconds']:.1f} s",
            flush=True,
        )


def torchft(folder, _):
    """Both sync every 30 steps, at a constant rate, and are timed from their first step. A loss is
    the mean of both sites' last 30 steps, and the goal is torchft's at the end."""
    job = scratch_job(folder, sync_every=30, steps=300, lr_schedule="constant", shuffle=False)
    pair = Pair(job, link(10, 0))
    with namespaces.two_hosts("10mbit") as hosts:
        pair.between(hosts)
        script = Path(__file__).with_name("torchft_peer.py")
        peers = [
            subprocess.Popen(
                ["ip", "netns", "exec", hosts[site], sys.executable, script, job, site],
                stdout=subprocess.PIPE,
            )
            for site in PAIR
        ]
        theirs = [json.loads(peer.communicate()[0]) for peer in peers]

    def curve(sites):
        losses = np.mean([[step["loss"] for step in site] for site in sites], axis=0)
        times = np.cumsum([step["seconds"] for step in sites[0]])
        return np.convolve(losses, np.ones(30) / 30, "valid"), times[29:]

    curves = {"torchft": curve(theirs), "Nebula": curve([pair.steps, pair.far_steps])}
    goal = max(losses.min() for losses, _ in curves.values())
    for name, (losses, times) in curves.items():
        first = np.argmax(losses <= goal)
        print(f"  {name}: {goal:.3f} after {times[first]:.1f} s, at step {first + 30}")


def lost(folder, _):
    """Times the longest step of another site while one is gone, and while it comes back."""
    sites, steps, patience = "abcd", 90, 3
    workload = replace(WORKLOADS["reference"], config=FROM_SCRATCH, task="causal-lm", rows=256)
    job = random_job(folder, workload, sites, {"steps": steps, "sync_every": 10}, backward="int4")
    values = {f"cloud.{site}.away_after": f"{patience}s" for site in sites}
    tasks.nebula("compile", job, *settings(values), "--out", folder / "bundles")
    mesh = SimpleNamespace(folder=folder, clouds=sites, links=[*itertools.combinations(sites, 2)])
    for victim, other in zip(sites, "bcda", strict=True):
        with Run(mesh, folder / f"without-{victim}") as run:
            run.start()
            ends = []
            while len(ends) < steps:
                wait_until(
                    lambda run=run, other=other, ends=ends: len(run.lines(other)) > len(ends)
                )
                ends.append(time.perf_counter())
                if len(ends) == steps // 3:
                    run.kill(victim)
                if len(ends) == 2 * steps // 3:
                    run.start(victim)
            run.expect_exit(0)
        gaps = np.diff(ends)
        usual, leaving, back = np.median(gaps[:28]), gaps[28:58].max(), gaps[58:].max()
        print(
            f"  without {victim}: away_after and {(leaving - patience) / usual - 1:+.1f} steps; "
            f"its return {back / usual - 1:.1f} steps; a step takes {usual:.2f} s",
            flush=True,
        )


def scale(folder, _):
    workload = replace(WORKLOADS["reference"], timed_steps=29)
    sent = []
    for count in (2, 16):
        sites, own = [f"s{index}" for index in range(count)], folder / str(count)
        job = random_job(own, workload, sites, {"steps": 30, "sync_every": 30}, backward="int4")
        tasks.nebula("train", job, "--out", own / "run")
        lines = [read_lines(own / f"run/clouds/{site}/metrics.jsonl") for site in sites]
        sent.append(max(sum(step["sent_bytes"] for step in site) for site in lines))
        print(
            f"  {count} sites: {sent[-1] / 1e6:.2f} MB, {sent[-1] / sent[0]:.2f} times", flush=True
        )

    config = FROM_SCRATCH | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32000}
    config |= {"num_hidden_layers": 14, "num_attention_heads": 16}
    large = replace(workload, config=config, task="causal-lm")
    job = random_job(folder / "large", large, PAIR, {"steps": 100, "sync_every": 30})
    start = time.perf_counter()
    tasks.nebula("compile", job, "--fetch-weights", "--out", folder / "large/bundles")
    plan = json.loads((folder / "large/bundles/plan.json").read_text())
    weights = plan["clouds"][0]["trained"]["values"]
    print(f"  {weights / 1e9:.2f}B trained weights compile in {time.perf_counter() - start:.0f} s")


def main():
    parts = {part.__name__: part for part in (hidden, scratch, tuning, torchft, lost, scale)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts, metavar="PART")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument(
        "--runs",
        nargs="+",
        help="SYNC_EVERY:CODEC[:OUTER_LEARNING_RATE:OUTER_MOMENTUM[:SYNC_DELAY]]",
    )
    options = parser.parse_args()
    os.environ.setdefault("NEBULA_BIN_DIR", str(Path(shutil.which("neb-run")).parent))
    for name in options.parts:
        print(name, flush=True)
        parts[name](options.out.resolve() / name, options)


if __name__ == "__main__":
    main()
