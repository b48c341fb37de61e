"""A model that is traced without its weights trains as one that is traced with them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import families
import held_weights
import pytorch_reference as pytorch
import starting
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.errors import InputError
from nebula.inputs import Inputs
from nebula.models import pytorch_loading, pytorch_tracing

QUICK = [families.LLAMA, families.BERT]
OTHERS = [families.GPT2, *families.SUPPORTED, *families.RELATIVES, *families.MORE_RELATIVES]
FAMILIES = QUICK + [pytest.param(it, marks=pytest.mark.soak) for it in OTHERS if it not in QUICK]


@pytest.fixture
def hollow(monkeypatch, tmp_path):
    """Calling it makes every model count as large."""

    def begin():
        monkeypatch.setattr(pytorch_loading, "MOST_PARAMETERS_TO_FILL", 0)
        monkeypatch.setenv("NEBULA_CACHE_DIR", str(tmp_path / "hollow-cache"))

    return begin


def write(folder, family, **model):
    family.save(folder)
    return write_job(
        folder / "job.toml",
        model={"source": "model", "task": family.task, **model},
        data={"train": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": 2},
        **topology(2),
    )


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_against_pytorch(family, hollow, tmp_path):
    hollow()
    job, out = write(tmp_path, family), tmp_path / "out"
    source = Inputs(jobs.load(job)).model
    assert (source.folder / "model.safetensors").stat().st_size < 4000
    nebula("train", job, "--out", out)
    reference = pytorch.train(family.build(), family.rows(), 2)
    pytorch.assert_same_steps(out, reference)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)


@pytest.mark.parametrize("family", [*QUICK, *FAMILIES[2:7]], ids=str)
def test_a_cloud_draws_the_random_weights_that_python_would(family, hollow, tmp_path):
    job = write(tmp_path, family, init="random")
    expected = starting.weights(Inputs(jobs.load(job)).model)
    hollow()
    source = Inputs(jobs.load(job)).model
    assert source.weights.sources
    np.testing.assert_equal(starting.weights(source), expected)
    nebula("compile", job, "--out", tmp_path / "bundles")
    for name, values in held_weights.of_bundles(tmp_path).items():
        np.testing.assert_equal(values.numpy(), expected[name], name)


def test_a_wrong_trace_is_caught_on_the_cut_down_copy(hollow, tmp_path, monkeypatch):
    def wrong(self, *tensors):
        is_exported = torch.jit.is_tracing() or torch.compiler.is_exporting()
        return right(self, *tensors) * (2 if is_exported else 1)

    hollow()
    right = pytorch_tracing.Graph.forward
    monkeypatch.setattr(pytorch_tracing.Graph, "forward", wrong)
    monkeypatch.setattr(pytorch_tracing, "capture", pytorch_tracing.trace)
    with pytest.raises(InputError, match="differs"):
        Inputs(jobs.load(write(tmp_path, families.LLAMA))).model  # noqa: B018


def test_a_missing_or_short_shard_is_named(tmp_path):
    job = write(tmp_path, families.LLAMA)
    (tmp_path / "model/model.safetensors").unlink()
    families.LLAMA.build().save_pretrained(tmp_path / "model", max_shard_size="20KB")
    shard = sorted(tmp_path.glob("model/*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=f"{shard.name} is damaged or cut short"):
        Inputs(jobs.load(job)).plan()
    shard.unlink()
    with pytest.raises(InputError, match=f"lacks {shard.name}"):
        Inputs(jobs.load(job)).plan()


@pytest.mark.soak
def test_more_layers_need_no_more_kernels(tmp_path):
    sizes = []
    for depth in (4, 12):
        (folder := tmp_path / str(depth)).mkdir()
        family = replace(
            families.LLAMA, config=families.LLAMA.config | {"num_hidden_layers": depth}
        )
        nebula("compile", write(folder, family, lora={"rank": 2}), "--out", folder / "bundles")
        sizes.append(sum(it.stat().st_size for it in folder.rglob("kernels.so")))
    assert sizes[1] < 1.15 * sizes[0]
