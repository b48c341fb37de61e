"""The rewrites that save memory, against PyTorch: bf16, and logits in chunks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import families
import pytorch_reference as pytorch
from harness import checkpoint, losses, nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

STEPS = 4
MASKED_LM, T5 = families.SUPPORTED[1], families.SUPPORTED[4]


def write(folder, family, rows, model=None, **train):
    family.build().save_pretrained(folder / "model")
    save_file(rows, folder / "rows.safetensors")
    job = write_job(
        folder / "job.toml",
        model={"source": "model", "task": family.task, **(model or {})},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 2},
        train=pytorch.TRAIN | {"steps": STEPS, **train},
        **topology(2),
    )
    # Exporting here fills the cache, and spares the command from importing PyTorch again.
    assert Inputs(jobs.load(job)).model.graph.is_file()
    return job


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def distance(gradients, exact):
    errors = [np.linalg.norm(gradients[name] - exact[name]) for name in exact]
    return np.linalg.norm(errors) / np.linalg.norm([np.linalg.norm(g) for g in exact.values()])


@pytest.mark.parametrize(
    "family",
    [
        families.LLAMA,
        *(pytest.param(f, marks=pytest.mark.soak) for f in (families.BERT, families.GPT2, T5)),
    ],
    ids=str,
)
def test_bf16_is_as_close_to_fp32_as_autocast_is(family, tmp_path):
    job, out = write(tmp_path, family, family.rows(), precision="bf16"), tmp_path / "out"
    messages = nebula("train", job, "--out", out).stderr
    has_instructions = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    assert ("no bf16 instructions" in messages) != has_instructions

    exact = pytorch.train(family.build(), family.rows(), STEPS)
    peer = pytorch.train(under_autocast(family.build()), family.rows(), STEPS)
    gradients = pytorch.first_gradients(out)
    assert gradients.keys() == exact.first_gradients.keys()
    error = distance(gradients, exact.first_gradients)
    assert (
        10 * pytorch.TOLERANCE < error < 1.5 * distance(peer.first_gradients, exact.first_gradients)
    )
    np.testing.assert_allclose(losses(out), peer.losses, rtol=2**-7)


def test_bf16_resumes_from_its_master_weights_bit_for_bit(tmp_path):
    job = write(tmp_path, families.LLAMA, families.LLAMA.rows(), precision="bf16")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    nebula("train", job, "--out", whole)
    # The first step's learning rate does not depend on the number of steps.
    nebula("train", job, "--set", "train.steps=1", "--out", resumed)
    assert "Resuming after step 1" in nebula("train", job, "--out", resumed).stderr

    assert losses(resumed) == losses(whole)
    np.testing.assert_equal(*(checkpoint(out, STEPS, "weights") for out in (resumed, whole)))
    for kind in ("weights", "optimizer"):
        types = {tensor.dtype for tensor in checkpoint(whole, STEPS, kind).values()}
        assert types == {np.dtype(np.float32)}


@pytest.mark.soak
def test_bf16_stores_frozen_weights_rounded(tmp_path):
    family, lora = families.LLAMA, {"lora": {"rank": 4, "alpha": 8, "dropout": 0.0}}
    job = write(tmp_path, family, family.rows(), lora)
    sizes = {}
    for precision in ("fp32", "bf16"):
        out = tmp_path / precision
        nebula("train", job, "--set", f"train.precision={precision}", "--out", out)
        sizes[precision] = sum(f.stat().st_size for f in out.glob("bundles/*/weights.safetensors"))
    assert sizes["bf16"] < 0.75 * sizes["fp32"]
    np.testing.assert_allclose(losses(tmp_path / "bf16"), losses(tmp_path / "fp32"), rtol=2**-7)


@pytest.mark.parametrize(
    "family", [MASKED_LM, pytest.param(families.GPT2, marks=pytest.mark.soak)], ids=str
)
def test_a_wide_head_gives_pytorchs_gradients(family, tmp_path):
    """A batch of 8 rows of 72 tokens is two chunks, and most positions have no label."""
    wide = {"vocab_size": 1100, "max_position_embeddings": 80}
    config = {key: value for key, value in family.config.items() if key != "n_positions"}
    family = replace(family, config=config | wide)
    rows = family.rows()
    rows = {name: tensor.repeat(1, 3) for name, tensor in rows.items() if tensor.ndim == 2}
    rows["attention_mask"] = torch.ones_like(rows["input_ids"])
    job, out = write(tmp_path, family, rows, micro_batches=1), tmp_path / "out"
    nebula("train", job, "--out", out)

    assert "tensor<288x1100xf32>" in next(out.glob("bundles/home/*.mlir")).read_text()
    reference = pytorch.train(family.build(), rows, STEPS)
    pytorch.assert_same_steps(out, reference)
    pytorch.assert_same_gradients(pytorch.first_gradients(out), reference.first_gradients)
