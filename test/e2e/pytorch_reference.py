"""Trains a model in plain PyTorch, with the loss of transformers, and compares Nebula's run."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers

from harness import checkpoint, read_lines

BATCH_SIZE = 8
TOLERANCE = 1e-4
# Gradients that are zero in theory, such as that of a key's bias, are rounding noise in practice.
GRADIENT_FLOOR = 1e-6

# The [train] table that `train` below mirrors. 20 rows make batches of 8, 8 and 4.
TRAIN = {
    "batch_size": BATCH_SIZE,
    "learning_rate": 1e-3,
    "weight_decay": 0.01,
    "warmup_steps": 0,
    "dropout": False,
    "shuffle": False,
    "checkpoint_every": 1,
    "keep_checkpoints": 0,
}


@dataclass(frozen=True)
class Reference:
    losses: list
    gradient_norms: list
    first_gradients: dict  # After clipping.


def loss_of(model, rows):
    batch = {name: tensor for name, tensor in rows.items() if not name.startswith("lengths.")}
    if "QuestionAnswering" in type(model).__name__:
        start, end = batch.pop("labels").unbind(1)
        outputs = model(**batch)
        # Padding is no answer; otherwise the loss would depend on how far a batch is padded.
        hidden = batch["attention_mask"] == 0
        return sum(
            torch.nn.functional.cross_entropy(logits.masked_fill(hidden, -torch.inf), target) / 2
            for logits, target in ((outputs.start_logits, start), (outputs.end_logits, end))
        )
    return model(**batch).loss


def train(model, rows, steps):
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(
        weights.values(), lr=TRAIN["learning_rate"], weight_decay=TRAIN["weight_decay"]
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)
    starts = range(0, len(rows["labels"]), BATCH_SIZE)
    losses, norms, first_gradients = [], [], {}
    for step in range(steps):
        start = starts[step % len(starts)]
        loss = loss_of(model, {name: rows[name][start : start + BATCH_SIZE] for name in rows})
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item())
        if step == 0:
            first_gradients = {
                name: weight.grad.numpy().copy()
                for name, weight in weights.items()
                if weight.grad is not None
            }
        optimizer.step()
        schedule.step()
    return Reference(losses, norms, first_gradients)


def first_gradients(out):
    """After one step, Adam's first moment is the gradient times 1 - beta1."""
    suffix = ".exp_avg"
    state = checkpoint(out, 1, "optimizer")
    return {name.removesuffix(suffix): state[name] / 0.1 for name in state if name.endswith(suffix)}


def assert_same_steps(out, reference):
    steps = read_lines(out / "metrics.jsonl")
    np.testing.assert_allclose([step["loss"] for step in steps], reference.losses, rtol=TOLERANCE)
    np.testing.assert_allclose(steps[0]["gradient_norm"], reference.gradient_norms[0], TOLERANCE)


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        error = np.linalg.norm(actual[name] - gradient)
        assert error <= TOLERANCE * np.linalg.norm(gradient) + GRADIENT_FLOOR, name
