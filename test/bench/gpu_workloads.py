"""Published shapes of decoders, as jobs for one GPU. Their weights come from the seed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit
from safetensors.numpy import save_file

Config = Mapping[str, Any]


def _decoder(model_type: str, *sizes: int, **others: Any) -> Config:
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "vocab_size",
    )
    usual = {"max_position_embeddings": 32768, "tie_word_embeddings": False}
    return {"model_type": model_type, **dict(zip(names, sizes, strict=True)), **usual, **others}


LLAMA_1B = _decoder("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True)
LLAMA_8B = _decoder("llama", 32, 4096, 14336, 32, 8, 128256)
QWEN_7B = _decoder("qwen2", 28, 3584, 18944, 28, 4, 152064)
QWEN3_4B = _decoder("qwen3", 36, 2560, 9728, 32, 8, 151936, head_dim=128)
GEMMA2_9B = _decoder("gemma2", 42, 3584, 14336, 16, 8, 256000, head_dim=256)
GEMMA2_27B = _decoder("gemma2", 46, 4608, 36864, 32, 16, 256000, head_dim=128)
GEMMA3_1B = _decoder("gemma3_text", 26, 1152, 6912, 4, 1, 262144, head_dim=256, sliding_window=512)
LORA = {"rank": 16, "alpha": 32, "dropout": 0.0}


def with_layers(config: Config, count: int) -> Config:
    return {**config, "num_hidden_layers": count}


def write_job(folder: Path, config: Config, rows: int, tokens: int, padding: int = 0) -> Path:
    """A job that trains adapters in bf16 on one batch. Its last row ends in `padding`."""
    (folder / "model").mkdir(parents=True, exist_ok=True)
    (folder / "model/config.json").write_text(json.dumps(config))
    ids = np.random.default_rng(0).integers(3, config["vocab_size"], size=(rows, tokens))
    mask = np.ones_like(ids)
    mask[-1, tokens - padding :] = 0
    tensors = {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}
    save_file(tensors, folder / "rows.safetensors")
    tables = {
        "model": {"source": "model", "task": "causal-lm", "init": "random", "lora": LORA},
        "data": {"train": "rows.safetensors", "buckets": 1},
        "train": {
            "steps": 1,
            "batch_size": rows,
            "precision": "bf16",
            "learning_rate": 3e-4,
            "lr_schedule": "constant",
            "warmup_steps": 0,
            "weight_decay": 0.0,
            "shuffle": False,
        },
        "cloud": [{"name": "home", "device": "cuda"}],
    }
    (folder / "job.toml").write_text(tomlkit.dumps(tables))
    return folder / "job.toml"
