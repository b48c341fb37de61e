"""Jobs on text for a tiny model, which the commands then train."""

import json

from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs
from nebula.tasks import TASKS, preparation
from text_tasks import write_description, write_model, write_records

STEPS, BATCH_SIZE, RATE = 10, 6, 1e-3
TRAIN = {
    "steps": STEPS,
    "batch_size": BATCH_SIZE,
    "micro_batches": 2,
    "learning_rate": RATE,
    "dropout": False,
    "shuffle": False,
}


def write(folder, task, family, records, *, clouds=2, model=(), data=(), train=(), **tables):
    """The first 20 records train, and the rest evaluate. The model in start/ has its head."""
    write_records(folder / "train.jsonl", records[:20])
    write_records(folder / "eval.jsonl", records[20:])
    is_new = not (folder / "start").exists()
    source = write_description(family, folder / "start") if is_new else folder / "start"
    path = write_job(
        folder / "job.toml",
        model={"source": source, "task": task, **dict(model)},
        data={"train": "train.jsonl", "eval": "eval.jsonl", "buckets": 2, **dict(data)},
        train={key: it for key, it in (TRAIN | dict(train)).items() if it is not None},
        **topology(clouds) | tables,
    )
    job = jobs.load(path)
    if is_new:
        write_model(
            source, TASKS[task], **TASKS[task].model_config(preparation.prepare_cached(job))
        )
    return job


def train(job, out):
    """Returns the summary."""
    assert Inputs(job).model.graph.exists()  # exported here, where PyTorch is already loaded
    nebula("train", *job.arguments(), "--out", out)
    return json.loads((out / "summary.json").read_text())


def batches(records):
    """Those of `STEPS` steps."""
    epoch = [records[first : min(first + BATCH_SIZE, 20)] for first in range(0, 20, BATCH_SIZE)]
    return [epoch[step % len(epoch)] for step in range(STEPS)]


def losses_in_pytorch(model, loss_of, records, groups=None):
    import torch
    import transformers

    optimizer = torch.optim.AdamW(groups or model.parameters(), RATE, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    found = []
    for batch in batches(records):
        (loss := loss_of(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found
