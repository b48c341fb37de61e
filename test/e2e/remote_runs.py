"""A small job for `nebula run`, and what its tests ask of a run."""

import json

from harness import losses, nebula, read_lines, write_job

STEPS = 600
AWKWARD = "a b'; touch x $(id)"
# With this delay on the cables, the steps outlast whatever a test does meanwhile.
SLOW = 0.03


def write(job, home, rented, **train):
    """The plan is pinned, so that two runs agree whatever is measured."""
    return write_job(
        job,
        model={"source": "model.onnx", "loss": "cross_entropy"},
        data={"train": "train.safetensors", "eval": "eval.safetensors"},
        train={"steps": STEPS, "batch_size": 16, "micro_batches": 1, "learning_rate": 0.01}
        | {"checkpoint_every": 5, "mirror_every": 10, "eval_every": 200, **train},
        partition={"clouds": ["home", "rented", "home"], "cuts": ["layer1", "layer3"]},
        cloud=[{"name": "home", "threads": 1, **home}, {"name": "rented", "threads": 1, **rented}],
        link=[{"between": ["home", "rented"], "forward": "none", "backward": "none"}],
    )


def status(out):
    return json.loads(nebula("status", out, "--json").stdout)


def states(out):
    return {cloud["name"]: cloud["state"] for cloud in status(out)["clouds"]}


def assert_same_run(out, calm):
    assert (out / "model/model.onnx").read_bytes() == (calm / "model/model.onnx").read_bytes()
    assert losses(out) == losses(calm)
    assert read_lines(out / "eval.jsonl") == read_lines(calm / "eval.jsonl")
