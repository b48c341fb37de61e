"""What a model may do in Python that one fixed graph cannot: left out, or refused at once."""

from typing import Any

import torch

from nebula.job import Job

_LAYER_DROP_KEYS = ("layerdrop", "layer_drop")
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_ROUNDING = 1e-4


def check(job: Job, model: Any) -> None:
    """Refuses what the exporters would take minutes to fail on, or would silently leave out."""
    if job.model.init != "random" and getattr(model.config, "quantization_config", None):
        raise job.error(
            "model.source",
            f'cannot train "{job.model.source}": it is quantised; give the model that it was made '
            "from, or if its weights are plain floats, remove quantization_config from config.json",
        )
    if obstacle := _obstacle(model):
        raise job.error(
            "model.source",
            f'cannot train "{job.model.source}": {obstacle}, which Nebula does not support',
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


def _obstacle(model: Any) -> str | None:
    config = model.config.get_text_config()
    counts = (getattr(config, key, None) for key in _EXPERT_COUNT_KEYS)
    if any(isinstance(count, int) and count > 1 for count in counts):
        # The other ways to run experts give each its rows, in shapes that depend on the data.
        if config._experts_implementation != "batched_mm":
            return "it is a mixture of experts"
        if getattr(config, "output_router_logits", False):
            return "output_router_logits in its config.json adds the routers' balancing loss"
    # A model that also takes images or sound may convolve those.
    text_model = model if config is model.config else model.get_decoder()
    for name, module in text_model.named_modules():
        if isinstance(module, torch.nn.Conv1d):
            return f"its layer {name} is a convolution"
    return None
