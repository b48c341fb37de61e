"""LoRA trains as in PEFT, and comes back both merged and as an adapter that PEFT loads."""

import json

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

import families
import pytorch_reference as pytorch
from harness import nebula, topology, write_job
from nebula import job as jobs
from nebula.inputs import Inputs

STEPS = 5


def starting_factors(out):
    """Nebula draws LoRA's first factor itself, so the reference has to start from that draw."""
    files = out.glob("bundles/*/weights.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def with_lora(model, lora, start):
    config = peft.LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        target_modules=[pattern.strip("*.") for pattern in lora["targets"]],
        modules_to_save=[pattern.strip("*.") for pattern in lora.get("also_train", [])],
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    adapted = peft.get_peft_model(model, config).eval()
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            key = f"{name}.weight.lora_A"
            layer.lora_A["default"].weight.data = (
                start[key] if key in start else start[f"{key}_T"].T
            )
    return adapted


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        (families.BERT, {"targets": ["*.query.*", "*.value.*"], "also_train": ["classifier.*"]}),
        (families.GPT2, {"targets": ["*.c_attn.*", "*.c_proj.*"]}),
        pytest.param(
            families.LLAMA,
            {
                "targets": [
                    f"*.{layer}_proj.*" for layer in ("q", "k", "v", "o", "gate", "up", "down")
                ]
            },
            marks=pytest.mark.soak,
        ),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_against_peft(family, layers, tmp_path):
    family.save(tmp_path)
    lora, out, rows = {"rank": 4, "alpha": 24, **layers}, tmp_path / "out", family.rows()
    job = write_job(
        tmp_path / "job.toml",
        model={"source": "model", "task": family.task, "lora": lora},
        data={"train": "rows.safetensors", "eval": "rows.safetensors", "buckets": 1},
        train=pytorch.TRAIN | {"steps": STEPS},
        **topology(2),
    )
    assert Inputs(jobs.load(job)).model.graph.is_file()
    nebula("train", job, "--out", out)

    reference = with_lora(family.build(), lora, starting_factors(out))
    pytorch.assert_same_steps(out, pytorch.train(reference, rows, STEPS))

    merged = families.AUTO_CLASSES[family.task].from_pretrained(out / "model")
    adapted = peft.PeftModel.from_pretrained(family.build(), out / "adapter")
    reported = json.loads((out / "summary.json").read_text())["eval"]["loss"]
    with torch.no_grad():
        for model in (reference, merged, adapted):
            loss = pytorch.loss_of(model, rows).item()
            np.testing.assert_allclose(loss, reported, rtol=pytorch.TOLERANCE)
        assert abs(pytorch.loss_of(family.build(), rows).item() / reported - 1) > 1e-2
