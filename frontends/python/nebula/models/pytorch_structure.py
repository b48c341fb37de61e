"""What a model may do in Python that one fixed graph cannot: left out, or refused at once."""

from typing import Any

import torch

from nebula.job import Job
from nebula.models import pytorch_experts

_LAYER_DROP_KEYS = ("layerdrop", "layer_drop")
_ROUNDING = 1e-4


def check(job: Job, model: Any) -> None:
    """Refuses what the exporters would take minutes to fail on, or would silently leave out."""
    if job.model.init != "random" and getattr(model.config, "quantization_config", None):
        raise job.error(
            "model.source",
            f'cannot train "{job.model.source}": it is quantised; give the model that it was made '
            "from, or if its weights are plain floats, remove quantization_config from config.json",
        )
    if pytorch_experts.count(model.config) > 1 and not model._can_set_experts_implementation():
        raise job.error(
            "model.source",
            f'cannot train "{job.model.source}": its experts take their rows in shapes that depend '
            "on the data, and transformers has no other way to run them",
        )


def check_causal(job: Job, model: Any) -> None:
    """transformers puts a causal head on an encoder too, which then reads the answers."""
    with torch.no_grad():
        first, second = model.eval()(input_ids=torch.tensor([[3, 4, 5], [3, 6, 7]])).logits[:, 0]
    if (first - second).abs().max() > _ROUNDING * first.abs().max():
        raise job.error(
            "model.task",
            f'"{job.model.source}" sees the tokens that causal-lm asks it to predict; use '
            'task = "masked-lm", or set "is_decoder": true in its config.json',
        )


def turn_off_layer_drop(model: Any) -> bool:
    """Returns whether it was on. The configuration keeps its rate for the trained model."""
    found = [
        (module, key)
        for module in model.modules()
        for key in _LAYER_DROP_KEYS
        if isinstance(getattr(module, key, None), float) and getattr(module, key) > 0
    ]
    for module, key in found:
        setattr(module, key, 0.0)
    return bool(found)
