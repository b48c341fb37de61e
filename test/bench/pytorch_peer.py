"""PyTorch's side of the speed benchmark: `pytorch_peer.py JOB eager|compiled`.

Each line on its input is a step's index. It runs the job's steps from that one on, and prints
their seconds and its peak memory.
The model is transformers' own, with its default fused attention, and the optimizer is fused AdamW.
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from nebula import job as jobs
from nebula.data.manifest import Manifest
from nebula.job import Job
from nebula.tasks import task_of
from nebula.tasks.preparation import prepare_cached


def is_bf16(job: Job) -> bool:
    return job.settings["train"]["precision"] == "bf16"


def build_model(job: Job, data: Manifest) -> Any:
    task = task_of(job)
    config = transformers.AutoConfig.from_pretrained(
        job.model.source, use_cache=False, **task.model_config(data)
    )
    auto_class = getattr(transformers, task.auto_class)
    # PEFT keeps its adapters in fp32 on a base in bf16.
    dtype = torch.bfloat16 if job.model.lora and is_bf16(job) else torch.float32
    if job.model.init == "random":
        model = auto_class.from_config(config, dtype=dtype)
    else:
        model = auto_class.from_pretrained(job.model.source, config=config, dtype=dtype)
    if lora := job.model.lora:
        import peft

        adapters = peft.LoraConfig(
            r=lora["rank"],
            lora_alpha=lora["alpha"],
            lora_dropout=lora["dropout"],
            target_modules="all-linear",
        )
        model = peft.get_peft_model(model, adapters)
    return model.train()


def batches(job: Job, data: Manifest) -> Iterator[dict[str, torch.Tensor]]:
    """The rows in the file's order, each batch padded to its longest row."""
    names, size = [*task_of(job).graph_inputs(data), "labels"], job.train.batch_size
    for start in range(0, job.settings["train"]["steps"] * size, size):
        batch = {
            name: torch.from_numpy(data.tensor("train", name)[start : start + size].astype(int))
            for name in names
        }
        longest = int(batch["attention_mask"].sum(1).max())
        yield {
            name: rows[:, :longest].contiguous() if rows.ndim > 1 else rows
            for name, rows in batch.items()
        }


def peak_memory_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def main() -> None:
    job = jobs.load(Path(sys.argv[1]))
    data, settings = prepare_cached(job), job.settings["train"]
    torch.set_num_threads(job.settings["cloud"][0]["threads"])
    model = build_model(job, data)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        weights, settings["learning_rate"], weight_decay=settings["weight_decay"], fused=True
    )
    forward = torch.compile(model) if sys.argv[2] == "compiled" else model
    all_batches = list(batches(job, data))
    for line in sys.stdin:
        seconds = []
        for batch in all_batches[int(line) :]:
            start = time.perf_counter()
            with torch.autocast("cpu", torch.bfloat16, enabled=is_bf16(job)):
                loss = forward(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, settings["clip_norm"])
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        print(json.dumps({"seconds": seconds, "memory": peak_memory_bytes()}), flush=True)


if __name__ == "__main__":
    main()
