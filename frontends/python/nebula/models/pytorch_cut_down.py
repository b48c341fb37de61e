"""A small model of a large one's class and settings, to check the exporter's work on."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from nebula.models.size import EXPERT_COUNT_KEYS

_MOST_PARAMETERS = 1e8
_HEADS, _INNER_WIDTH, _VOCABULARY = 4, 256, 512
_HEAD_KEYS = ("num_attention_heads", "decoder_attention_heads")
_DEPTH_KEYS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
_INNER_WIDTH_KEYS = (
    *("intermediate_size", "moe_intermediate_size", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    *("d_ff", "n_inner", "encoder_ffn_dim", "decoder_ffn_dim"),
)


def build(config: Any, from_config: Callable[[Any], Any]) -> Any:
    """With random weights. None if the usual keys do not make this model small, or break it."""
    with suppress(Exception):  # The model's own code checks the sizes, and may raise anything.
        small = copy.deepcopy(config)
        _shrink(small.get_text_config())
        with torch.device("meta"):
            if from_config(small).num_parameters() > _MOST_PARAMETERS:
                return None
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = from_config(small)
        ids = torch.tensor([[3, 4, 5]])
        both = {"decoder_input_ids": ids} if small.is_encoder_decoder else {}
        model.base_model(input_ids=ids, **both)
        return model
    return None


def _shrink(config: Any) -> None:
    """Heads keep their width and their grouping, and each kind of layer occurs."""

    def limit(keys: tuple[str, ...], most: int) -> None:
        for key in keys:
            if isinstance(value := getattr(config, key, None), int):
                setattr(config, key, min(value, most))

    heads, layers = config.num_attention_heads, config.num_hidden_layers
    kinds = list(getattr(config, "layer_types", None) or ())
    depth = max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    if heads > _HEADS:
        config.hidden_size = config.hidden_size // heads * _HEADS
        is_grouped = (getattr(config, "num_key_value_heads", None) or heads) < heads
        limit(("num_key_value_heads", "num_kv_heads"), _HEADS // 2 if is_grouped else _HEADS)
        limit(_HEAD_KEYS, _HEADS)
    limit(_DEPTH_KEYS, depth)
    limit(_INNER_WIDTH_KEYS, _INNER_WIDTH)
    limit(("vocab_size",), _VOCABULARY)
    if not getattr(config, "n_group", None):
        limit(EXPERT_COUNT_KEYS, 2 * (getattr(config, "num_experts_per_tok", None) or _HEADS))
    for key, value in list(vars(config).items()):
        if key.endswith("_token_id") and value is not None:
            setattr(config, key, min(value, _VOCABULARY - 1) if isinstance(value, int) else 2)
        elif isinstance(value, list) and len(value) == layers and "layer" in key:
            setattr(config, key, value[:depth])
