"""AdamW with its moments in bytes follows PyTorch's AdamW, and resumes and divides exactly."""

from dataclasses import replace

import numpy as np
import pytest

import families
import pytorch_reference as pytorch
import ranks
from harness import checkpoint, losses, nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

STEPS = 30
WIDE = {"hidden_size": 64, "intermediate_size": 96}
FAMILY = replace(families.LLAMA, config=families.LLAMA.config | WIDE)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    FAMILY.save(folder := tmp_path_factory.mktemp("adamw8bit"))
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": FAMILY.task},
        data={"train": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS, "optimizer": "adamw8bit", "micro_batches": 2},
        **topology(2),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", folder / "whole")
    return job


def test_it_follows_adamw(job):
    out, start, model = job.parent / "whole", FAMILY.build().state_dict(), FAMILY.build()
    np.testing.assert_allclose(losses(out), pytorch.train(model, FAMILY.rows(), STEPS).losses, 2e-3)
    weights, state = (checkpoint(out, STEPS, kind) for kind in ("weights", "optimizer"))
    for name, expected in model.state_dict().items():
        error = np.linalg.norm(weights[name] - expected.numpy())
        assert error < 0.03 * (expected - start[name]).norm(), name
        held = sum(tensor.nbytes for key, tensor in state.items() if key.startswith(f"{name}."))
        assert held / expected.numel() == (2 + 8 / 128 if expected.numel() >= 4096 else 8), name


def test_it_resumes_bit_for_bit(job, tmp_path):
    nebula("train", job, "--out", tmp_path, "--set=train.steps=1")
    nebula("train", job, "--out", tmp_path)
    for kind in ("weights", "optimizer"):
        np.testing.assert_equal(
            *(checkpoint(it, STEPS, kind) for it in (tmp_path, job.parent / "whole"))
        )


@ranks.needs_mpi
def test_replicas_each_keep_whole_blocks(job, tmp_path):
    nebula("train", job, "--out", tmp_path, "--set=cloud.rented.replicas=2")
    np.testing.assert_allclose(losses(tmp_path), losses(job.parent / "whole"), rtol=1e-3)
    found, expected = (checkpoint(it, 1, "optimizer") for it in (tmp_path, job.parent / "whole"))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        most = 1 if tensor.dtype == np.int8 else 1e-4 * np.abs(tensor).max()
        assert np.abs(found[name].astype("f") - tensor).max() <= most, name
