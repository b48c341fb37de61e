"""Transformers on clouds of several ranks give PyTorch's losses and gradients."""

import json

import pytest

import pytorch_reference as pytorch
import ranks
from families import BERT, GPT2
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

pytestmark = ranks.needs_mpi

UNEQUAL = [{"replicas": 2}, {"replicas": 3}]
SIDE_BY_SIDE = [{"devices": 2, "replicas": 2}]


@pytest.mark.parametrize(
    ("family", "clouds"),
    [
        (BERT, SIDE_BY_SIDE),
        pytest.param(BERT, UNEQUAL, marks=pytest.mark.soak),
        pytest.param(GPT2, SIDE_BY_SIDE, marks=pytest.mark.soak),
        pytest.param(GPT2, UNEQUAL, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_ranks(family, clouds, tmp_path):
    """The rows have several lengths, and each epoch's last batch is short."""
    family.save(tmp_path)
    tables = topology(len(clouds))
    tables["cloud"] = [a | b for a, b in zip(tables["cloud"], clouds, strict=True)]
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task},
        data={"train": "rows.safetensors", "buckets": 2},
        train=pytorch.TRAIN | {"steps": 6, "micro_batches": 4},
        **tables,
    )
    # Exporting here fills the cache, and spares the command from importing PyTorch again.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    out = tmp_path / "out"
    nebula("train", job, "--out", out)

    reference = pytorch.train(family.build(), family.rows(), 6)
    pytorch.assert_same_steps(out, reference)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)

    held = json.loads((out / "summary.json").read_text())["ranks"]
    for cloud in tables["cloud"]:
        file = out / f"clouds/{cloud['name']}/checkpoints/step-6/optimizer.safetensors"
        # Small tensors' slices are padded. Unshared, the state would take `replicas` times as much.
        total = sum(rank["optimizer_state_bytes"] for rank in held[cloud["name"]])
        assert total == pytest.approx(file.stat().st_size, rel=0.4)
