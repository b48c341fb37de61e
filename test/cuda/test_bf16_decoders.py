"""Decoders in bf16 on the test double, with cuDNN's attention, against PyTorch in fp32."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import families
import held_weights
import pytorch_reference as pytorch
from harness import checkpoint, losses, nebula, settings, topology, write_job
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


def nebula_name(name):
    name = name.removeprefix("base_model.model.")
    return re.sub(r"\.(lora_[AB])\.default\.weight", r".weight.\1", name)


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

    # Step 4 has the first batch again, and adapters that are no longer zero.
    weights = checkpoint(out, 3, "weights")
    before, after = (checkpoint(out, step, "optimizer") for step in (3, 4))
    found = {
        name: (after[f"{name}.exp_avg"] - 0.9 * before[f"{name}.exp_avg"]) / 0.1 for name in weights
    }

    def gradients_there():
        reference = in_pytorch()
        for name, weight in reference.named_parameters():
            if weight.requires_grad:
                weight.data = torch.tensor(weights[nebula_name(name)])
        gradients = pytorch.train(reference, family.rows(), 1).first_gradients
        return {nebula_name(name): gradient for name, gradient in gradients.items()}

    expected = gradients_there()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = gradients_there()
    # bf16 may cost a little more than under PyTorch's autocast.
    for part in ("", "lora_A") if "lora" in model else ("",):
        names = [name for name in expected if part in name]
        ours, theirs, right = (
            np.concatenate([np.ravel(it[name]) for name in names])
            for it in (found, rounded, expected)
        )
        assert np.linalg.norm(ours - right) < 1.5 * np.linalg.norm(theirs - right)
