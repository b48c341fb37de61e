"""One stage of PyTorch's side of the link benchmark: `pytorch_pipeline.py JOB RANK ADDRESS`.

The job's BERT is cut in the middle and run by `torch.distributed.pipelining` under 1F1B, with 8
micro-batches, one thread, clipping and fused AdamW. For each line on its input, `float32` or
`float16` for the type that crosses, it runs a few steps and prints their seconds.
"""

import json
import sys
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import distributed
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from nebula import job as jobs
from nebula.tasks.preparation import prepare_cached
from pytorch_peer import batches, build_model

MICRO_BATCHES = 8
TIMED_STEPS = 2


class Half(torch.nn.Module):
    def __init__(self, model: Any, rank: int) -> None:
        super().__init__()
        layers = model.bert.encoder.layer
        middle = len(layers) // 2
        self.rank, self.wire = rank, torch.float32
        if rank == 0:
            parts = [model.bert.embeddings, *layers[:middle]]
        else:
            parts = [*layers[middle:], model.bert.pooler, model.dropout, model.classifier]
        self.parts = torch.nn.Sequential(*parts)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.parts(x).to(self.wire) if self.rank == 0 else self.parts(x.float())


def clip(weights: list[torch.Tensor], limit: float) -> None:
    squares = torch.nn.utils.get_total_norm([weight.grad for weight in weights]) ** 2
    distributed.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(weights, limit, squares.sqrt())


def main() -> None:
    job, rank = jobs.load(Path(sys.argv[1])), int(sys.argv[2])
    data, settings = prepare_cached(job), job.settings["train"]
    torch.set_num_threads(1)
    half = Half(build_model(job, data), rank)
    weights = list(half.parameters())
    optimizer = torch.optim.AdamW(weights, settings["learning_rate"], weight_decay=0, fused=True)
    distributed.init_process_group("gloo", f"tcp://{sys.argv[3]}", rank=rank, world_size=2)
    print("ready", flush=True)
    schedules = {}
    for line in sys.stdin:
        half.wire = getattr(torch, line.strip())
        # The first step of a schedule also exchanges shapes.
        warmup = int(half.wire not in schedules)
        if warmup:
            stage = PipelineStage(half, rank, 2, torch.device("cpu"))
            loss = torch.nn.functional.cross_entropy
            schedules[half.wire] = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=loss)
        seconds = []
        for batch in islice(batches(job, data), warmup + TIMED_STEPS):
            start = time.perf_counter()
            if rank == 0:
                schedules[half.wire].step(batch["input_ids"])
            else:
                schedules[half.wire].step(target=batch["labels"])
            clip(weights, settings["clip_norm"])
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds[warmup:]), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
