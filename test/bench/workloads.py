"""The jobs that the speed benchmark runs.

Speed does not depend on what the weights hold, so each model is a published shape with random
weights and needs no download. Only `sst2` takes real text, and so a real tokenizer, and
`smollm2-1.7b` real weights, since they are held in 16 bits.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

# The first step touches fresh memory and fills caches, on both sides.
WARMUP_STEPS = 1


@dataclass(frozen=True)
class Workload:
    config: (
        Mapping[str, Any] | str | None
    )  # For transformers, or a hub name. None stands for the SST-2 job.
    task: str
    rows: int
    tokens: int
    timed_steps: int
    lora: bool = False
    precision: str = "fp32"
    vocabulary: int = 49152  # of a model from the hub

    @property
    def steps(self) -> int:
        return WARMUP_STEPS + self.timed_steps


_BERT_BASE = {"model_type": "bert", "vocab_size": 30522}
_MINILM = {**_BERT_BASE, "hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
_DISTILGPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_layer": 6}
_SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

WORKLOADS = {
    "reference": Workload(_MINILM, "classification", 32, 64, timed_steps=6),
    "sst2": Workload(None, "classification", 32, 64, timed_steps=16),
    "bert-base": Workload(_BERT_BASE, "classification", 8, 128, timed_steps=2),
    "distilgpt2": Workload(_DISTILGPT2, "causal-lm", 4, 256, timed_steps=2),
    "smollm2-lora": Workload(_SMOLLM2, "causal-lm", 4, 256, timed_steps=2, lora=True),
    "smollm2-1.7b": Workload(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "causal-lm", 2, 128, timed_steps=2, lora=True
    ),
}


# For links, since `auto` compresses a pretrained model further.
PRETRAINED_REFERENCE = replace(
    WORKLOADS["reference"], config="sentence-transformers/all-MiniLM-L6-v2", vocabulary=30522
)


def long_rows(tokens: int) -> Workload:
    """One row through four of SmolLM2's layers."""
    config = {**_SMOLLM2, "num_hidden_layers": 4}
    return replace(WORKLOADS["distilgpt2"], config=config, rows=1, tokens=tokens, timed_steps=0)


def windowed(tokens: int) -> Workload:
    """One row through two layers as wide as Gemma 3 270M's, with Gemma 2's soft caps."""
    config = {
        "model_type": "gemma2",
        "vocab_size": 8192,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "max_position_embeddings": 32768,
        "sliding_window": 512,
        "layer_types": ["sliding_attention"] * 2,
    }
    return Workload(config, "causal-lm", 1, tokens, timed_steps=1, lora=True)


def write_job(workload: Workload, folder: Path, threads: int, sst2: Path) -> Path:
    """Writes the job and what it names. `sst2` is a folder that holds that data's train.tsv."""
    folder.mkdir(parents=True, exist_ok=True)
    model: dict[str, Any] = {"task": workload.task}
    data: dict[str, Any]
    if workload.config is None:
        model["source"] = "sentence-transformers/all-MiniLM-L6-v2"
        data = {"train": str(sst2.resolve() / "train.tsv"), "text": ["sentence"], "label": "label"}
        data["max_length"] = workload.tokens
    elif isinstance(workload.config, str):
        model["source"], data = workload.config, {"train": "train.safetensors"}
        save_file(random_rows(workload, workload.vocabulary), folder / data["train"])
    else:
        (folder / "model").mkdir(exist_ok=True)
        (folder / "model/config.json").write_text(json.dumps(workload.config))
        model |= {"source": "model", "init": "random"}
        data = {"train": "train.safetensors"}
        save_file(random_rows(workload, workload.config["vocab_size"]), folder / data["train"])
    train = {"steps": workload.steps, "batch_size": workload.rows, "shuffle": False}
    train["precision"] = workload.precision
    tables = {
        "[model]": model,
        **({"[model.lora]": {"rank": 8, "alpha": 16, "dropout": 0.0}} if workload.lora else {}),
        "[data]": data,
        "[train]": {**train, "learning_rate": 5e-5, "lr_schedule": "constant"},
        "[[cloud]]": {"name": "local", "threads": threads},
    }
    lines = []
    for header, table in tables.items():
        lines += [header, *(f"{key} = {json.dumps(value)}" for key, value in table.items()), ""]
    job = folder / "job.toml"
    job.write_text("\n".join(lines))
    return job


def random_rows(workload: Workload, vocabulary: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    ids = random.integers(vocabulary, size=(workload.steps * workload.rows, workload.tokens))
    labels = ids if workload.task == "causal-lm" else random.integers(2, size=len(ids))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
