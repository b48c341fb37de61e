"""Trains a job in plain PyTorch, on the rows that `nebula prepare` makes of its data."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import draws
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.tasks import task_of
from nebula.tasks.preparation import prepare_cached


def load_model(job: Job, data: Manifest) -> Any:
    task = task_of(job)
    torch.manual_seed(job.train.seed)
    return getattr(transformers, task.auto_class).from_pretrained(
        job.model.source, dtype=torch.float32, **task.model_config(data)
    )


def save_model(job: Job, model: Any, out: Path) -> None:
    model.save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(job.model.source).save_pretrained(out)


def train(job: Job, out: Path) -> list[float]:
    """Follows the job's AdamW settings for `train.steps`. Saves the model, returns the losses."""
    data = prepare_cached(job)
    model = load_model(job, data)
    if lora := job.model.lora:
        model = _with_lora(model, lora)
    losses = list(steps(job, data, model, _row_order(job, data)))
    save_model(job, model.merge_and_unload() if job.model.lora else model, out)
    return losses


def steps(job: Job, data: Manifest, model: Any, order: Iterable[Sequence[int]]) -> Iterator[float]:
    """Takes a step on each list of rows, and yields its loss."""
    settings = job.settings["train"]
    model.train(settings["dropout"])
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, settings["learning_rate"], weight_decay=settings["weight_decay"], fused=True
    )
    kind = settings["lr_schedule"].replace("constant", "constant_with_warmup")
    schedule = transformers.get_scheduler(
        kind, optimizer, settings["warmup_steps"], settings["steps"]
    )
    for batch in itertools.islice(_batches(job, data, order), settings["steps"]):
        loss = _loss(job, model, batch)
        loss.backward()
        if settings["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(weights, settings["clip_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


def _with_lora(model: Any, lora: Any) -> Any:
    import peft

    targets = [pattern.strip("*.") for pattern in lora["targets"]]
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        lora_dropout=lora["dropout"],
        target_modules=targets or "all-linear",
    )
    return peft.get_peft_model(model, config)


def _row_order(job: Job, data: Manifest) -> Iterator[Sequence[int]]:
    generator, count = np.random.default_rng(job.train.seed), data.splits["train"]["rows"]
    while True:
        order = generator.permutation(count) if job.settings["train"]["shuffle"] else range(count)
        for start in range(0, count, job.train.batch_size):
            yield order[start : start + job.train.batch_size]


def _batches(
    job: Job, data: Manifest, order: Iterable[Sequence[int]]
) -> Iterator[dict[str, torch.Tensor]]:
    """Each batch is cut to its longest row, as a padding collator would make it."""
    tensors = {name: data.tensor("train", name) for name in data.tensor_names}
    axes = {name: axis for name, (_, axis) in task_of(job).graph_inputs(data).items()}
    if job.model.task not in ("classification", "regression", "question-answering"):
        axes["labels"] = axes.get("decoder_input_ids", "sequence")
    # transformers makes the decoder's inputs from the labels, which checks ours.
    names = [name for name in {*axes, "labels"} if name != "decoder_input_ids"]
    for step, rows in enumerate(order, 1):
        batch = {name: tensors[name][rows] for name in names}
        if rule := data.preparation.get("masking"):
            ids = np.where(batch["labels"] < 0, batch["input_ids"], batch["labels"]).astype(int)
            keys = draws.row_keys(job.train.seed, step, len(rows))
            drawn = draws.masked(keys, ids, tensors["maskable"][rows], **rule)
            batch["input_ids"], batch["labels"] = drawn
        for name in axes.keys() & batch.keys():
            batch[name] = batch[name][:, : tensors[f"lengths.{axes[name]}"][rows].max()]
        yield {
            name: torch.from_numpy(array.astype(int) if array.dtype.kind in "iu" else array)
            for name, array in batch.items()
        }


def _loss(job: Job, model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    if job.model.task != "question-answering":
        return model(**batch).loss
    # transformers' own loss lets padding into the softmax over positions; Nebula's does not.
    labels = batch.pop("labels")
    outputs = model(**batch)
    padding = batch["attention_mask"] == 0
    starts, ends = (
        torch.nn.functional.cross_entropy(logits.masked_fill(padding, -torch.inf), positions)
        for logits, positions in zip(
            (outputs.start_logits, outputs.end_logits), labels.T, strict=True
        )
    )
    return (starts + ends) / 2
