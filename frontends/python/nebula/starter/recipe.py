"""Picks lengths and training values that usually fine-tune well. Nothing is searched for."""

import math
from collections.abc import Sequence
from typing import Any

from nebula.starter.job_text import Setting

_KEPT_WHOLE = 0.99
_LENGTH_MULTIPLE = 32
_MOST_HELD_OUT_ROWS = 2000
_FEWEST_ROWS_TO_SPLIT = 10
_FEWEST_STEPS, _MOST_STEPS = 200, 2000
_USUAL_EPOCHS, _MOST_EPOCHS = 3, 10


def length(key: str, lengths: Sequence[int], limit: int) -> Setting:
    """`lengths` are those of rows that were cut to `limit` already."""
    ordered = sorted(lengths)
    needed = ordered[math.ceil(_KEPT_WHOLE * len(ordered)) - 1]
    value = min(limit, _LENGTH_MULTIPLE * math.ceil(needed / _LENGTH_MULTIPLE))
    whole = sum(tokens <= value and tokens < limit for tokens in ordered) / len(ordered)
    return Setting(key, value, f"tokens; {math.floor(100 * whole)}% of sampled rows fit whole")


def held_out_share(rows: int) -> float | None:
    if rows < _FEWEST_ROWS_TO_SPLIT:
        return None
    return float(f"{min(0.1, _MOST_HELD_OUT_ROWS / rows):.1g}")


def learning_rate(config: Any, *, is_fresh: bool, has_lora: bool) -> Setting:
    width = getattr(config, "hidden_size", 768)
    if is_fresh:
        rate, suited = 1e-3, "weights that start at random"
    elif has_lora:
        rate, suited = 2e-4, "LoRA"
    elif getattr(config, "model_type", "").endswith("t5"):
        rate, suited = 3e-4, "T5 and its relatives"
    elif config is None:
        rate, suited = 1e-4, "fine-tuning; from random weights, try ten times that"
    else:
        rate = 1e-4 if width <= 512 else 5e-5 if width <= 768 else 2e-5
        suited = f"fine-tuning a model of width {width}"
    return Setting("learning_rate", rate, f"usual for {suited}")


def preference_rate(*, has_lora: bool) -> Setting:
    return Setting("learning_rate", 1e-5 if has_lora else 1e-6, "usual for preference tuning")


def schedule(rows: int, mean_tokens: float, *, is_evaluated: bool) -> list[Setting]:
    """Small data gets smaller batches and more passes, and large data a first run that ends."""
    batch = 32 if mean_tokens <= 64 else 16 if mean_tokens <= 192 else 8
    while batch > 8 and _USUAL_EPOCHS * rows / batch < _FEWEST_STEPS:
        batch //= 2
    batch = min(batch, rows)
    per_epoch = math.ceil(rows / batch)
    epochs = min(_MOST_EPOCHS, max(_USUAL_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)))
    epochs = min(epochs, _MOST_STEPS // per_epoch)
    steps = epochs * per_epoch or _MOST_STEPS
    if epochs:
        duration = Setting("epochs", epochs, f"about {steps:,} steps")
    else:
        share = f"{100 * steps / per_epoch:.2g}%"
        duration = Setting("steps", steps, f"sees {share} of the rows; `epochs = 1` would see all")
    settings = [
        duration,
        Setting("batch_size", batch, "rows in a step"),
        Setting("warmup_steps", steps // 20, "then the rate falls linearly to zero"),
    ]
    if is_evaluated:
        every = int(float(f"{max(10, steps / 5):.1g}"))
        settings.append(Setting("eval_every", every, "steps; the last is always scored"))
    return settings
