"""How large a Hugging Face model is, judged from its config.json without importing PyTorch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nebula.job import Job
from nebula.models import hub

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_MANY_PARAMETERS = 5e8


@dataclass(frozen=True)
class Size:
    in_layers: float = 0  # parameters
    in_tables: float = 0
    bytes_each: int = 4

    @property
    def parameters(self) -> float:
        return self.in_layers + self.in_tables

    @property
    def is_large(self) -> bool:
        return self.in_layers > _MANY_PARAMETERS


def estimate(job: Job) -> Size:
    """Zero if the configuration does not say; loading the model then tells what is wrong."""
    try:
        config = json.loads((hub.description_folder(job) / "config.json").read_bytes())
        return _estimate({**config, **(config.get("text_config") or {})})
    except (ValueError, TypeError, AttributeError, ZeroDivisionError):
        return Size()


def _estimate(config: Mapping[str, Any]) -> Size:
    def first(*keys: str, usual: float = 0) -> float:
        return float(next((config[key] for key in keys if config.get(key)), usual))

    width = first("hidden_size", "n_embd", "d_model", "dim")
    depth = first("num_hidden_layers", "n_layer", "num_layers", "n_layers", "encoder_layers")
    heads = first("num_attention_heads", usual=1)
    attention = 2 * width**2 * (1 + first("num_key_value_heads", usual=heads) / heads)
    # Decoders with grouped keys have a gate in their feed-forward block too.
    matrices = 3 if "num_key_value_heads" in config else 2
    inner = first("moe_intermediate_size", "intermediate_size", "d_ff", usual=4 * width)
    block = attention + matrices * width * inner * first(*EXPERT_COUNT_KEYS, usual=1)
    tables = 2 if config.get("tie_word_embeddings") is False else 1
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return Size(depth * block, tables * width * first("vocab_size"), 2 if is_narrow else 4)
