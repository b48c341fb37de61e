"""Trains a job in Nebula, repeats it in PyTorch with the same row order and dropout masks, and
compares the two step by step.

    tools/dev bench dropout examples/low-rank-split/squad-small.toml --out runs/dropout \\
        --set model.low_rank_split=

PyTorch decides where dropout acts and at what rate; only the random bits are Nebula's. A fault in
those bits would be on both sides, so their rate and independence are measured as well.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

import draws
import harness
import pytorch_training
import starting
from nebula import commands
from nebula.inputs import Inputs
from nebula.job import Job
from nebula.tasks import task_of
from nebula.tasks.trained import evaluate

MASK_AXES = ("steps", "layers", "rows", "heads", "queries", "keys")
_REPORTED_STEPS = 10


def dropout_streams(run: Path) -> list[int]:
    """One for each dropout of the compiled model. They ascend in the order of the forward pass."""
    programs = "".join(file.read_text() for file in run.glob("bundles/*/stages.mlir"))
    found = re.findall(r"neb\.(?:dropout|attention) .*stream = (\d+)", programs)
    return sorted(set(map(int, found)))


def starting_model(job: Job) -> Any:
    """With the head that Nebula drew. Fused attention would draw its own masks."""
    source = Inputs(job).model
    model = getattr(transformers, task_of(job).auto_class).from_config(
        transformers.AutoConfig.from_pretrained(source.folder),
        dtype=torch.float32,
        attn_implementation="eager",
    )
    weights = {name: torch.from_numpy(it) for name, it in starting.weights(source).items()}
    model.load_state_dict(weights, strict=False)
    return model


def replay(job: Job, model: Any, streams: Sequence[int]) -> list[float]:
    """Trains `model` on the rows and masks that Nebula draws, and gives each step's loss."""
    data, seed = Inputs(job).data, job.train.seed
    unused: list[tuple[int, int]] = []

    def order() -> Iterator[list[int]]:
        for step in itertools.count(1):
            unused.extend((step, stream) for stream in streams)
            yield draws.rows_of_step(seed, step, data.splits["train"]["rows"], job.train.batch_size)

    def dropout(values: torch.Tensor, p: float, *_: Any, **__: Any) -> torch.Tensor:
        if p == 0:
            return values
        assert unused, "PyTorch's model has more dropouts than Nebula's"
        step, stream = unused.pop(0)
        # Row by row, the hash's arrays stay in the processor's cache.
        keys = draws.row_keys(seed, step, len(values))
        dropped = np.stack([draws.dropped(key, stream, values.shape[1:], p) for key in keys])
        return values.masked_fill(torch.from_numpy(dropped), 0) / (1 - p)

    losses = []
    with mock.patch("torch.nn.functional.dropout", dropout):
        for loss in pytorch_training.steps(job, data, model, order()):
            assert not unused, "Nebula's model has more dropouts than PyTorch's"
            losses.append(loss)
    return losses


def sample_masks(
    seed: int, streams: Sequence[int], rate: float, steps: int, shape: Sequence[int]
) -> NDArray[np.bool_]:
    """Masks of attention's `shape`, along MASK_AXES."""
    keys = np.stack([draws.row_keys(seed, step + 1, shape[0]) for step in range(steps)])
    return np.stack([draws.dropped(keys, stream, shape[1:], rate) for stream in streams], axis=1)


def deviations(masks: NDArray[np.bool_], rate: float) -> dict[str, NDArray[np.float64]]:
    """For each axis, how far each slice's rate and each pair of slices' correlation lie from what
    independent draws give, in standard errors. They should look like draws from N(0, 1)."""
    scores = (masks - np.float32(rate)) / np.float32(np.sqrt(rate * (1 - rate)))
    found = {}
    for axis, name in enumerate(MASK_AXES):
        slices = np.moveaxis(scores, axis, 0).reshape(masks.shape[axis], -1)
        products = (slices @ slices.T)[np.triu_indices(len(slices), 1)]
        found[name] = np.append(slices.sum(1), products) / np.sqrt(slices.shape[1])
    return found


def _print_masks(job: Job, config: Any, streams: Sequence[int]) -> None:
    rate = config.attention_probs_dropout_prob
    shape = (job.train.batch_size, config.num_attention_heads, 32, 32)
    masks = sample_masks(job.train.seed, streams, rate, 16, shape)
    print(f"{len(streams)} dropouts; {masks.mean():.5f} of {masks.size:,} values dropped")
    for name, found in deviations(masks, rate).items():
        print(
            f"  across {name}: {len(found)} deviations, with a spread of {found.std():.2f} "
            f"standard errors, and at most {np.abs(found).max():.1f}"
        )


def _print_losses(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> None:
    print("steps      Nebula  PyTorch  largest difference")
    for start in range(0, len(ours), _REPORTED_STEPS):
        left, right = (losses[start : start + _REPORTED_STEPS] for losses in (ours, theirs))
        steps = f"{start + 1}-{start + len(left)}"
        print(f"{steps:9} {left.mean():7.4f} {right.mean():8.4f}  {np.abs(left - right).max():.1e}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands.add_job_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="folder for the runs")
    parser.add_argument("--tolerance", type=float, default=0.01, help="of a step's loss")
    arguments = parser.parse_args()
    job, run = commands.load_job(arguments), arguments.out / "nebula"

    subprocess.run(["nebula", "train", *job.arguments(), "--out", run], check=True)
    model, streams = starting_model(job), dropout_streams(run)
    if streams:
        _print_masks(job, model.config, streams)
    ours, theirs = np.array(harness.losses(run)), np.array(replay(job, model, streams))
    (arguments.out / "pytorch-losses.json").write_text(json.dumps(theirs.tolist()))
    pytorch_training.save_model(job, model, arguments.out / "pytorch")
    _print_losses(ours, theirs)
    if job.data.eval:
        print("Nebula ", json.loads((run / "summary.json").read_text())["eval"])
        print("PyTorch", evaluate(job, arguments.out / "pytorch"))
    return 0 if np.abs(ours - theirs).max() <= arguments.tolerance else 1


if __name__ == "__main__":
    sys.exit(main())
