"""Decoders in bf16 on the test double, with cuDNN's attention, against PyTorch in fp32."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import families
import held_weights
import pytorch_reference as pytorch
from harness import losses, nebula, settings, topology, write_job
from peft_reference import LLAMA_LAYERS, with_lora

STEPS = 10
LORA = {"rank": 8, "alpha": 16, "targets": LLAMA_LAYERS}
SIZES = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}


def decoder(model_type, **config):
    return replace(
        families.LLAMA, model_type=model_type, config=families.LLAMA.config | SIZES | config
    )


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def error_of(found, expected):
    return np.linalg.norm(found - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "model", "clouds", "changes"),
    [
        (decoder("qwen2"), {"lora": LORA, "quantize": "int4"}, 1, {}),
        (decoder("llama", vocab_size=1031), {}, 2, {}),
        soak(decoder("llama"), {"lora": LORA}, 2, {"plan.recompute": "true"}),
        soak(decoder("qwen3"), {}, 1, {"plan.recompute": "true"}),
        soak(decoder("gemma2", sliding_window=6, attn_logit_softcapping=2.0), {}, 1, {}),
        soak(families.GPT2, {}, 2, {}),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_ten_steps_follow_pytorch(family, model, clouds, changes, double, tmp_path):
    family.save(tmp_path)
    tables = topology(clouds)
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": "causal-lm", **model},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS, "micro_batches": 2, "precision": "bf16"},
        **tables | {"cloud": [cloud | {"device": "cuda"} for cloud in tables["cloud"]]},
    )
    out = tmp_path / "out"
    nebula("train", job, "--out", out, *settings(changes))
    plan = json.loads((out / "bundles/plan.json").read_text())
    assert {way for cloud in plan["clouds"] for way in cloud["attention"]} == {"cuDNN's kernel"}
    assert sum(counts.get("cudnn_calls", 0) for counts in double()) > 0

    def in_pytorch():
        reference = family.build()
        if "lora" not in model:
            return reference
        held_weights.take_over(reference, held := held_weights.of_bundles(out))
        return with_lora(reference, LORA, held)

    exact = pytorch.train(in_pytorch(), family.rows(), STEPS)
    np.testing.assert_allclose(losses(out), exact.losses, rtol=5e-3)
    # bf16 may cost the gradient a little more than it does under PyTorch's autocast.
    with torch.autocast("cpu", torch.bfloat16):
        rounded = pytorch.train(in_pytorch(), family.rows(), 1).first_gradients
    found, names = pytorch.first_gradients(out), list(exact.first_gradients)
    keys = [name.removeprefix("base_model.model.") for name in names]
    keys = [key.replace(".lora_A.default.weight", ".weight.lora_A") for key in keys]
    keys = [key.replace(".lora_B.default.weight", ".weight.lora_B") for key in keys]

    def joined(gradients, order):
        return np.concatenate([np.ravel(gradients[name]) for name in order])

    expected = joined(exact.first_gradients, names)
    assert error_of(joined(found, keys), expected) < 1.5 * error_of(
        joined(rounded, names), expected
    )
