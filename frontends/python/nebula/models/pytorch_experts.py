"""Mixtures of experts: the form in which they are exported, and their balancing loss."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from nebula.models import pytorch_marks
from nebula.models.pytorch_tracing import Signature
from nebula.models.size import EXPERT_COUNT_KEYS


def count(config: Any) -> int:
    values = (getattr(config.get_text_config(), key, None) for key in EXPERT_COUNT_KEYS)
    return next((value for value in values if isinstance(value, int)), 0)


@contextmanager
def looked_up(model: Any) -> Iterator[None]:
    """Has each token look its experts' matrices up, which the compiler raises to one product."""
    if not hasattr(model, "config") or count(model.config) <= 1:
        yield
        return
    before = model.config._experts_implementation
    model.set_experts_implementation("batched_mm")
    try:
        yield
    finally:
        model.set_experts_implementation(before)


def with_penalty(signature: Signature, model: Any) -> Signature:
    """Adds the output `penalty` wherever transformers would add the balancing loss to its own."""
    config = model.config.get_text_config()
    factor = getattr(model, "router_aux_loss_coef", None) or (
        model.can_generate() and getattr(config, "router_aux_loss_coef", None)
    )
    if not (factor and getattr(config, "output_router_logits", False)):
        return signature

    def compute(model: Any, inputs: dict[str, Any]) -> tuple[Any, ...]:
        calls = []

        def note(module: Any, _: Any, given: Mapping[str, Any], outputs: Any) -> None:
            calls.append((outputs.router_logits, given))

        with model.register_forward_hook(note, with_kwargs=True):
            outputs = signature.compute(model, inputs)
        ((logits, given),) = calls
        mask = given.get("attention_mask", torch.ones_like(given["input_ids"]))
        mask = mask.reshape(inputs["input_ids"].shape[0], -1, 1).float()
        penalty = factor * _imbalance(logits, mask, config.num_experts_per_tok)
        return *(outputs if isinstance(outputs, tuple) else [outputs]), penalty

    return replace(signature, compute=compute, outputs={**signature.outputs, "penalty": None})


def _imbalance(logits: Sequence[Any], mask: Any, chosen: int) -> Any:
    """Of the Switch Transformer (Fedus, Zoph and Shazeer 2021), over all layers together."""
    experts = int(logits[0].shape[-1])
    sums = []
    for layer in logits:
        chances = layer.reshape(mask.shape[0], -1, experts).softmax(2)
        choices = (chances.topk(chosen).indices[..., None] == torch.arange(experts)).float().sum(2)
        sums.append((torch.cat([choices, chances, torch.ones_like(mask)], 2) * mask).sum(1))
    totals = pytorch_marks.whole_batch(sum(sums)).sum(0)
    means = totals[:-1] / totals[-1]
    return experts * (means[:experts] * means[experts:]).sum()
